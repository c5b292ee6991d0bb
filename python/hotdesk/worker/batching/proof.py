"""Proves that a transformers model answers each row of a batch as it does alone.

Nothing in a model's files says whether it does: ConvBERT and FNet, among others, let padding into
their answers. A probe reruns some rows alone and compares the results. It vouches only for similar
batches, so a batch that is longer, more padded, larger or more varied is probed before its answers
are used. A probe compares the model's raw outputs, since a saturated score or a chosen token would
hide a difference.

`hf:MODEL` and `--auto-batch` share this. Importing it imports torch.
"""

import contextlib
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from hotdesk.worker.batching import batcher
from hotdesk.worker.batching.rules import Unsafe

# Allowed difference between a row alone and in a batch, relative to the largest output or to 1.
# float32 rounds by about 1e-6, and padding or another row that leaks in shows as 1e-2.
_TOLERANCE = 5e-5
_PERIOD = 256  # One batch in this many is rechecked against its rows run alone, even if proved.
_KINDS_MAX = 64
_ERRORS_MAX = 8  # Batching stops once this many checks in a row have raised.
# Rounding can flip a near tie, and so an answer. Batching stops if 3 of the last 16 checks differ.
_TIES_MAX, _RECENT_PROBES = 3, 16
_SHORT_ROWS = 4  # Rows of consecutive lengths, for models that pool tokens in twos or fours.
_STEPS = 2  # Generation steps in a probe: the first reads the prompt, and the second the cache.
# Compare hidden states too: padding's effect may be faint in the logits. Cheap for a few rows.
_WITH_LAYERS = {"output_hidden_states": True}
_HALVES = torch.float16, torch.bfloat16

Tensors = dict[str, torch.Tensor]
Outputs = list[tuple[str, torch.Tensor]]


class Padding(NamedTuple):
    token_id: int
    is_left: bool

    def add(self, name: str, tensor: torch.Tensor, length: int) -> torch.Tensor:
        missing = length - tensor.shape[1]
        sides = (missing, 0) if self.is_left else (0, missing)
        value = self.token_id if name == "input_ids" else 0
        return torch.nn.functional.pad(tensor, sides, value=value) if missing else tensor


@dataclass(frozen=True, kw_only=True)
class Batch:
    """The inputs of one batched model call, kept so that its rows can be rerun alone."""

    model: Any
    forward: Callable[..., Any] | None  # With its options bound. None for a `generate` call.
    inputs: Tensors  # Each has the rows as its first dimension.
    padding: Padding | None = None  # None: such batches are never padded.
    lengths: list[int] = field(default_factory=list)  # With `padding`: each row's own tokens.
    outputs: Outputs = field(default_factory=list)  # `forward`'s. If empty, a probe reruns it.

    @property
    def main(self) -> torch.Tensor:
        return self.inputs.get("input_ids", next(iter(self.inputs.values())))

    def columns_of(self, row: int) -> slice:
        if not self.padding:
            return slice(None)
        return slice(-self.lengths[row], None) if self.padding.is_left else slice(self.lengths[row])

    def take(self, row: int, columns: slice | list[int]) -> Tensors:
        return {
            name: tensor[row : row + 1, columns] if self.is_per_token(name) else tensor[row, None]
            for name, tensor in self.inputs.items()
        }

    def is_per_token(self, name: str) -> bool:
        return bool(self.padding) and self.inputs[name].shape == self.main.shape


class _Coverage(NamedTuple):
    length: int = 0
    padding: int = 0
    rows: int = 0
    different_rows: int = 0  # Equal rows cannot show that one leaks into another.

    def extended_by(self, batch: Batch) -> "_Coverage":
        rows = batch.main.flatten(1)
        count, length = rows.shape
        different = self.different_rows
        if count > different:
            different = max(different, len(rows.sum(1).unique()))
        padding = length - min(batch.lengths, default=length)
        return _Coverage(
            max(self.length, length), max(self.padding, padding), max(self.rows, count), different
        )


class Proof:
    """Tracks which batches of a model are verified. Calls of a `kind` pass the same arguments."""

    def __init__(self) -> None:
        self._coverage: dict[Hashable, _Coverage] = {}
        self._unprobed_count = 0
        self._error_count = 0
        self._recent_ties: deque[bool] = deque(maxlen=_RECENT_PROBES)

    def allows(
        self, kind: Hashable, batches: Sequence[Batch], compare: Callable[[], str | None]
    ) -> bool:
        """Whether the answers of these batches may be used. Raises `Unsafe` if none may.

        `compare` goes with every probe, and covers the code around the model. It repeats one
        caller's whole call alone, and returns what differs. Any other exception says only that
        these batches are not proved.
        """
        covered = self._coverage.get(kind, _Coverage())
        beyond: list[Batch] = []
        for batch in batches:
            if (further := covered.extended_by(batch)) != covered:
                covered, beyond = further, [*beyond, batch]
        self._unprobed_count += 1
        is_due = self._unprobed_count >= _PERIOD or any(self._recent_ties)
        if not (beyond or is_due) and kind in self._coverage:
            return True

        try:
            leak = next(filter(None, map(_probe, beyond or batches[:1])), None)
            difference = leak or compare()
        except Exception as error:
            self._error_count += not batcher.is_out_of_memory(error)
            if self._error_count >= _ERRORS_MAX:
                raise Unsafe(f"its batches cannot be checked: {error!r}") from None
            raise
        self._recent_ties.append(bool(difference))
        if leak or sum(self._recent_ties) >= _TIES_MAX:
            raise Unsafe(f"a batch did not answer as its calls do alone: {difference}")
        if difference:
            return False
        if len(self._coverage) >= _KINDS_MAX:
            self._coverage.clear()
        self._coverage[kind] = covered
        self._unprobed_count = self._error_count = 0
        return True


def _probe(batch: Batch) -> str | None:
    """Returns how rows differ when run alone: the most padded, the last, and very short copies."""
    rows = {len(batch.main) - 1, batch.lengths.index(min(batch.lengths)) if batch.padding else 0}
    is_half = any(weights.dtype in _HALVES for weights in batch.model.parameters())
    if is_half:
        batch = replace(batch, outputs=[])
    with torch.no_grad(), _InFloat32() if is_half else contextlib.nullcontext():
        difference = _compare_rows(batch, sorted(rows))
        for hard in _shorten(batch, batch.padding) if batch.padding else ():
            difference = difference or _compare_rows(hard, range(len(hard.lengths)), **_WITH_LAYERS)
    return difference


def _shorten(batch: Batch, padding: Padding) -> Iterator[Batch]:
    """Yields shortened copies of the longest row, which keep its special tokens.

    They come in batches as long as this one and no larger, since that is known to fit in memory.
    """
    row = batch.lengths.index(max(batch.lengths))
    ids = batch.inputs["input_ids"][row].tolist()
    positions = batch.inputs["attention_mask"][row].nonzero().flatten().tolist()
    special = [getattr(batch.model.config, f"{x}_token_id", None) for x in ("bos", "eos", "sep")]
    words = [at for at in positions[1:-1] if ids[at] not in special]
    fixed = set(positions) - set(words)
    choices = [sorted({*fixed, *words[:count]}) for count in range(1, _SHORT_ROWS + 1)]
    short = [batch.take(row, columns) for columns in choices if columns]

    def join(name: str, rows: list[Tensors]) -> torch.Tensor:
        if not batch.is_per_token(name):
            return torch.cat([each[name] for each in rows])
        return torch.cat([padding.add(name, each[name], len(ids)) for each in rows])

    for first in range(0, len(short), len(batch.lengths)):
        rows = short[first : first + len(batch.lengths)]
        inputs = {name: join(name, rows) for name in batch.inputs}
        lengths = [each["input_ids"].shape[1] for each in rows]
        yield replace(batch, inputs=inputs, lengths=lengths, outputs=[])


def _compare_rows(batch: Batch, rows: Sequence[int], **options: bool) -> str | None:
    together = batch.outputs or _observe(batch, batch.inputs | options)
    for row in rows:
        columns = batch.columns_of(row)
        alone = _observe(batch, batch.take(row, columns) | options)
        if len(alone) != len(together):
            return "the outputs are of different kinds"
        for (name, expected), (_, whole) in zip(alone, together, strict=True):
            found = whole[row : row + 1] if whole.ndim else whole
            if found.ndim > 1 and found.shape != expected.shape:
                found = found[:, columns]
            if difference := find_difference(name, expected, found):
                return difference
    return None


def _observe(batch: Batch, inputs: Mapping[str, Any]) -> Outputs:
    if batch.forward:
        return [*tensors_in(batch.forward(**inputs))]
    if batch.model.config.is_encoder_decoder:
        count = len(next(iter(inputs.values())))
        start = torch.arange(_STEPS, device=batch.main.device).repeat(count, 1)
        return [*tensors_in(batch.model(**inputs, decoder_input_ids=start, use_cache=False))]

    output = batch.model.generate(
        **{name: inputs[name] for name in batch.inputs},
        **({"pad_token_id": batch.padding.token_id} if batch.padding else {}),
        max_new_tokens=_STEPS,
        max_length=None,
        do_sample=False,
        num_beams=1,
        num_return_sequences=1,
        logits_processor=[_SameToken()],
        output_logits=True,
        return_dict_in_generate=True,
    )
    return [*tensors_in(output.logits, "logits")]


class _SameToken:
    """Forces the same token at each step, so that a near tie cannot make two runs diverge."""

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        forced = torch.zeros_like(scores)
        forced[:, scores.shape[1] // 2] = 1
        return forced


class _InFloat32(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Runs each operation in float32, since half precision's rounding would hide a difference."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*_widen(args), **{key: _widen(x) for key, x in (kwargs or {}).items()})


def _widen(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_widen, value))
    if isinstance(value, torch.Tensor) and value.dtype in _HALVES:
        return value.float()
    return torch.float32 if isinstance(value, torch.dtype) and value in _HALVES else value


def tensors_in(output: Any, name: str = "output") -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(output, Mapping):
        for key, value in output.items():
            yield from tensors_in(value, key)
    elif isinstance(output, tuple | list):
        for value in output:
            yield from tensors_in(value, name)
    elif isinstance(output, torch.Tensor):
        yield name, output


def find_difference(name: str, alone: torch.Tensor, batched: torch.Tensor) -> str | None:
    """Describes how two tensors differ by more than rounding, if they do."""
    if not alone.is_floating_point():
        return None if torch.equal(alone, batched) else "the tokens differ"
    if alone.shape != batched.shape:
        return f"the shape of {name} differs"
    alone, batched = alone.detach(), batched.detach()
    scale = max(1, float(alone.nan_to_num(0, 0, 0).abs().max())) if alone.numel() else 1
    if torch.allclose(alone, batched, rtol=0, atol=_TOLERANCE * scale, equal_nan=True):
        return None
    return f"{name} is off by {float((alone - batched).abs().nan_to_num(0).max()):.2g}"
