"""Batches a task's rows only for as long as batching is proved to give the same answers.

The libraries pad and join the rows themselves. So this module records the inputs that they give the
model, and has `proof` check those before any answer is used. Importing it imports torch.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch

from hotdesk.base.import_hooks import replacing
from hotdesk.frameworks.huggingface.pipelines.task import Parameters, Task, length_of
from hotdesk.worker.batching import proof, rules
from hotdesk.worker.batching.rules import Unsafe

# How far a batched answer may differ from an unbatched one. `proof` checks the model in float32.
_TOLERANCE, _HALF_PRECISION_TOLERANCE = 1e-4, 5e-2


class Checked:
    """Runs batches, on the model's thread. Once `off_because` is set, rows run one at a time."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._proof = proof.Proof()
        self._recording: list[proof.Batch] | None = None
        self.off_because = rules.find_fault(task.network)
        is_half = any(weights.element_size() < 4 for weights in task.network.parameters())
        self._tolerance = _HALF_PRECISION_TOLERANCE if is_half else _TOLERANCE
        # Turn TF32 off: it rounds convolutions to three digits, differently for each batch size.
        torch.backends.cudnn.allow_tf32 = False
        if model := next(iter(task.models()), None):
            self._record(model, "generate" if task.generates else "forward")

    def run(self, rows: list[Any], parameters: Parameters) -> list[Any]:
        batches: list[proof.Batch] = []
        try:
            if not self.off_because and (results := self._run_together(rows, parameters, batches)):
                return results
        except Unsafe as why:
            self.off_because = str(why)
        except Exception:
            # Raise, so that the batcher retries in halves. But if one row was itself a batch (of
            # candidate labels or context windows), the batcher cannot split it: rerun it below.
            if len(rows) > 1 or not batches:
                raise
        batches.clear()
        return [self._task.run_alone(row, parameters) for row in rows]

    def _run_together(
        self, rows: list[Any], parameters: Parameters, batches: list[proof.Batch]
    ) -> list[Any] | None:
        """Records the model's inputs in `batches`. Returns None if the results are not proved."""
        self._recording = batches
        try:
            results = self._task.run(rows, copy.deepcopy(parameters))
        finally:
            self._recording = None

        def compare() -> str | None:
            at = min(range(len(rows)), key=lambda at: length_of(rows[at]))  # The most padded row.
            alone = self._task.run_alone(rows[at], parameters)
            return None if _is_close(results[at], alone, self._tolerance) else "the answers differ"

        is_batch = batches or len(rows) > 1  # One row may expand to a batch, as in zero-shot.
        if is_batch and not self._proof.allows(frozenset(parameters), batches, compare):
            return None
        return results

    def _record(self, model: Any, name: str) -> None:
        original = getattr(model, name)

        @replacing(model, name)
        def record(*args: Any, **kwargs: Any) -> Any:
            batches = self._recording
            if batches is None or not (batch := self._describe(model, original, kwargs)):
                return original(*args, **kwargs)
            batches.append(batch)
            output = original(*args, **kwargs)
            if batch.forward and len(batches) == 1:  # Keep only the first output, to save memory.
                batch.outputs.extend(proof.tensors_in(output))
            return output

    def _describe(
        self, model: Any, method: Callable[..., Any], arguments: dict[str, Any]
    ) -> proof.Batch | None:
        """Describes a call of the model for `proof`, or returns None if it has one row."""
        inputs = {key: x for key, x in arguments.items() if isinstance(x, torch.Tensor)}
        if not inputs or len(next(iter(inputs.values()))) == 1:
            return None
        options = {key: x for key, x in arguments.items() if key not in inputs}
        forward = None if self._task.generates else functools.partial(method, **options)
        if "input_ids" not in inputs:
            return proof.Batch(model=model, forward=forward, inputs=inputs)

        if "attention_mask" not in inputs:
            raise Unsafe("it takes no attention mask, and so would read the padding")
        lengths = inputs["attention_mask"].sum(1).tolist()
        if not all(lengths):  # Fail the batch, so that the batcher isolates the empty row.
            raise ValueError("an input has no tokens")
        tokenizer = self._task.tokenizer
        padding = proof.Padding(tokenizer.pad_token_id, tokenizer.padding_side == "left")
        return proof.Batch(
            model=model, forward=forward, inputs=inputs, padding=padding, lengths=lengths
        )


def _is_close(one: Any, other: Any, tolerance: float) -> bool:
    one, other = (x.tolist() if hasattr(x, "tolist") else x for x in (one, other))
    if isinstance(one, float) and isinstance(other, float):
        return abs(one - other) <= tolerance * max(1, abs(other))
    if isinstance(one, dict) and isinstance(other, dict) and one.keys() == other.keys():
        # Compare only scores, if any: two labels with nearly the same score may swap places.
        keys = one.keys() & {"score", "scores"} or one.keys()
        return all(_is_close(one[key], other[key], tolerance) for key in keys)
    if isinstance(one, list) and isinstance(other, list) and len(one) == len(other):
        return all(_is_close(*pair, tolerance) for pair in zip(one, other, strict=True))
    return bool(one == other)
