"""Which model calls may be merged, and how they are padded, joined and split again.

Only what is listed here as safe is merged. Importing this imports torch.
"""

import copy
import functools
import inspect
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch

from hotdesk.worker.batching import proof, rules
from hotdesk.worker.batching.proof import tensors_in
from hotdesk.worker.batching.rules import Unsafe

_TOKENS = "input_ids", "attention_mask", "token_type_ids"
_OTHER_INPUTS = ("pixel_values",)

_FORWARD_OPTIONS = "return_dict", "output_hidden_states", "use_cache", "interpolate_pos_encoding"
_PER_TOKEN_OUTPUTS = "start_logits", "end_logits"  # Three-dimensional outputs are per token too.


class Modes(NamedTuple):
    """torch's per-thread settings, which a batch's thread must copy from its callers."""

    has_gradients: bool
    is_inference: bool
    stream: Any

    @classmethod
    def read(cls, device: torch.device) -> "Modes":
        if _is_autocast(device.type):
            raise Unsafe("they run under autocast, where a batch rounds differently")
        stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        return cls(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), stream)

    @contextmanager
    def entered(self) -> Iterator[None]:
        stream = nullcontext() if self.stream is None else torch.cuda.stream(self.stream)
        inference = torch.inference_mode(self.is_inference)
        with inference, torch.set_grad_enabled(self.has_gradients), stream:
            yield


def _is_autocast(device_type: str) -> bool:
    try:
        return bool(torch.is_autocast_enabled(device_type))
    except TypeError:  # Before torch 2.4.
        return bool(torch.is_autocast_enabled() or torch.is_autocast_cpu_enabled())


def find_fault(model: Any) -> str | None:
    """Returns why the model would make one row's answer depend on the others, if it would."""
    if getattr(model, "peft_config", None):
        return "it has adapters, which a request may switch. Merge them into its weights"
    if fault := rules.find_fault(model):
        return fault
    for weights in model.parameters():
        if weights.dtype not in (torch.float32, torch.float64):
            return f"its weights are {weights.dtype}, in which a batch rounds differently"
    return None


class Call:
    """One call of a model. The constructor raises `Unsafe` unless the call may be merged."""

    def __init__(
        self, model: Any, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.model = model
        self._run = functools.partial(method, model)
        self.run_alone = functools.partial(self._run, *args, **kwargs)
        self._options = self._name_arguments(args, kwargs)
        self._inputs = {
            name: self._options.pop(name)
            for name in (*_TOKENS, *_OTHER_INPUTS)
            if self._options.get(name) is not None
        }
        first = self._check_inputs()
        self.rows: int = first.shape[0]
        self.length: int = first.shape[1] if "input_ids" in self._inputs else 0
        self.modes = Modes.read(first.device)

        # `_examine` may change these three.
        self.weight = self.length  # A length that is proportional to the call's cost.
        self._forward: Callable[..., Any] | None = None  # See `proof.Batch.forward`.
        self._pads_left = False
        settings, may_be_padded = self._examine()
        self._may_be_padded = may_be_padded = may_be_padded and self._find_mask()
        # Calls of one `kind` share the checks that batching keeps their answers (`proof.Proof`).
        self.kind: Hashable = method, may_be_padded, *self._inputs, *sorted(settings)
        self.group: Hashable = (
            method,  # A subclass may call its base's `forward` as well as its own.
            self.modes,
            repr(sorted(settings.items())),
            None if may_be_padded else self.length,
            *(
                (n, t.dtype, t.device, t.shape[1 + (n in _TOKENS) :])
                for n, t in self._inputs.items()
            ),
        )

    def _name_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        raise NotImplementedError

    def _examine(self) -> tuple[dict[str, Any], bool]:
        """Returns the settings in force, and whether they allow padding."""
        raise NotImplementedError

    def run_merged(self, calls: Sequence["Call"], batch: proof.Batch) -> list[Any]:
        raise NotImplementedError

    def _check_inputs(self) -> torch.Tensor:
        if ("input_ids" in self._inputs) == ("pixel_values" in self._inputs):
            raise Unsafe("they pass neither input_ids nor pixel_values, or both")
        first: torch.Tensor = self._inputs.get("input_ids", self._inputs.get("pixel_values"))
        for name, tensor in self._inputs.items():
            if type(tensor) is not torch.Tensor or tensor.requires_grad or not tensor.numel():
                raise Unsafe(f"{name} is not a plain tensor with something in it")
            if tensor.ndim < 2 or (
                name in _TOKENS and (tensor.ndim, tensor.shape) != (2, first.shape)
            ):
                raise Unsafe(f"{name} does not have one row for each input")
        return first

    def _find_pad_id(self) -> int | None:
        pad_id = getattr(self.model.config, "pad_token_id", None)
        return pad_id if isinstance(pad_id, int) and pad_id >= 0 else None

    def _find_mask(self) -> bool:
        """Returns whether there is an attention mask. Adds one of all ones, if that is safe."""
        if not self.length or rules.scales_by_longest_row(self.model):
            return False
        if "attention_mask" not in _parameters(self.model.__class__):
            return False
        if "attention_mask" not in self._inputs:
            ids, pad_id = self._inputs["input_ids"], self._find_pad_id()
            if pad_id is not None and bool((ids == pad_id).any()):
                return False
            self._inputs["attention_mask"] = torch.ones_like(ids)
        return True

    def join(self, calls: Sequence["Call"]) -> proof.Batch:
        """Pads and concatenates the inputs of calls that share this call's `group`."""
        if not self._may_be_padded:
            inputs = {n: torch.cat([call._inputs[n] for call in calls]) for n in self._inputs}
            return proof.Batch(model=self.model, forward=self._forward, inputs=inputs)
        padding = proof.Padding(self._find_pad_id() or 0, self._pads_left)
        lengths = [call.length for call in calls for _ in range(call.rows)]
        inputs = {
            name: torch.cat([padding.add(name, call._inputs[name], max(lengths)) for call in calls])
            for name in self._inputs
        }
        return proof.Batch(
            model=self.model, forward=self._forward, inputs=inputs, padding=padding, lengths=lengths
        )


@functools.lru_cache(256)
def _parameters(cls: Any) -> list[str]:
    return [*inspect.signature(cls.forward).parameters][1:]


class ForwardPass(Call):
    def _name_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        named = dict(zip(_parameters(self.model.__class__), args, strict=False))
        if len(named) < len(args) or named.keys() & kwargs.keys():
            raise Unsafe("their arguments do not fit its forward()")
        return {**named, **kwargs}

    def _examine(self) -> tuple[dict[str, Any], bool]:
        for name, value in self._options.items():
            is_known = name in _FORWARD_OPTIONS and isinstance(value, bool)
            if not (is_known or value is None or value is False):
                raise Unsafe(f"they pass {name}, which is not known to be safe in a batch")
        self._forward = functools.partial(self._run, **self._options)
        # Do not pad left-padded input: in a decoder, a pad token attends to all positions alike.
        mask = self._inputs.get("attention_mask")
        return self._options, mask is None or bool(mask[:, 0].all())

    def run_merged(self, calls: Sequence[Call], batch: proof.Batch) -> list[Any]:
        output = self._run(**batch.inputs, **self._options)
        batch.outputs.extend(tensors_in(output))
        rows, longest = sum(call.rows for call in calls), max(call.length for call in calls)

        def cut(value: Any, name: str, own: slice, length: int) -> Any:
            if value is None:
                return None
            if isinstance(value, torch.Tensor) and value.shape[:1] == (rows,):
                if length == longest or (value.ndim <= 2 and name not in _PER_TOKEN_OUTPUTS):
                    return value[own].clone()
                if value.ndim <= 3 and value.shape[1] == longest:
                    return value[own, :length].clone(memory_format=torch.contiguous_format)
            elif type(value) in (tuple, list):
                return type(value)(cut(each, name, own, length) for each in value)
            elif isinstance(value, dict):
                return type(value)(**{key: cut(value[key], key, own, length) for key in value})
            hint = ". Pass use_cache=False" if "Cache" in type(value).__name__ else ""
            raise Unsafe(f"its {name} cannot be split among the callers{hint}")

        return [cut(output, "output", own, call.length) for call, own in _rows_of(calls, 1)]


class Generation(Call):
    _settings: dict[str, Any]

    def _name_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        named = {**dict(zip(("inputs", "generation_config"), args, strict=False)), **kwargs}
        main = self.model.main_input_name
        if len(named) < len(args) + len(kwargs) or ("inputs" in named and main in named):
            raise Unsafe("their arguments are not of a kind known to be safe in a batch")
        if "inputs" in named:
            named[main] = named.pop("inputs")
        if "generation_config" in named:  # Copy it: the user may change it while this call waits.
            named["generation_config"] = copy.copy(named["generation_config"])
        return named

    def _examine(self) -> tuple[dict[str, Any], bool]:
        given = dict(self._options)
        configs = self.model.generation_config, given.pop("generation_config", None)
        settings = self._settings = rules.safe_settings(given, *configs)
        # Count the new tokens too: they are most of the cost, and padding does not change them.
        self.weight += 4 * int(settings.get("max_new_tokens", 20))
        may_be_padded = rules.allow_padding(settings, self.model)
        if self.model.config.is_encoder_decoder:
            return settings, may_be_padded
        if not self.length:
            raise Unsafe("they give a decoder-only model no input_ids")

        self._pads_left = True
        mask = self._inputs.get("attention_mask")
        is_left_padded = mask is None or bool(mask[:, -1].all())
        return settings, may_be_padded and is_left_padded

    def _find_pad_id(self) -> int | None:
        pad_id = self._settings.get("pad_token_id")
        return pad_id if isinstance(pad_id, int) and pad_id >= 0 else super()._find_pad_id()

    def run_merged(self, calls: Sequence[Call], batch: proof.Batch) -> list[Any]:
        has_prompt = not self.model.config.is_encoder_decoder
        output = self._run(**batch.inputs, **self._options)
        copies = self._settings.get("num_return_sequences", 1)
        if type(output) is not torch.Tensor or len(output) != copies * sum(c.rows for c in calls):
            raise Unsafe("its output cannot be split among the callers")

        # Cut each call's output where its own rows ended, as it would have stopped there alone.
        first_new = max(call.length for call in calls) if has_prompt else 1
        stops = self._settings.get("eos_token_id", [])
        stop_ids = set(stops) if isinstance(stops, list | tuple) else {stops}
        ends = [
            next((at + 1 for at in range(first_new, len(row)) if row[at] in stop_ids), len(row))
            for row in output.tolist()
        ]
        return [
            output[own, first_new - call.length if has_prompt else 0 : max(ends[own])].clone(
                memory_format=torch.contiguous_format
            )
            for call, own in _rows_of(calls, copies)
        ]


def _rows_of(calls: Sequence[Call], copies: int) -> Iterator[tuple[Call, slice]]:
    start = 0
    for call in calls:
        yield call, slice(start, start := start + call.rows * copies)


def watch_gradients(output: Any, on_backward: Callable[[], None]) -> None:
    for _, tensor in tensors_in(output):
        if tensor.requires_grad:
            tensor.register_hook(lambda _: on_backward())


def find_difference(alone: Any, merged: Any) -> str | None:
    expected, found = [*tensors_in(alone)], [*tensors_in(merged)]
    if type(alone) is not type(merged) or len(expected) != len(found):
        return "the outputs are of different kinds"
    pairs = zip(expected, found, strict=True)
    differences = (proof.find_difference(*this, that) for this, (_, that) in pairs)
    return next(filter(None, differences), None)
