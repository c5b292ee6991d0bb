"""Runs a task's rows together only while that is proved to keep their answers.

The libraries pad and join the rows themselves. So this records what they give the model, and has
`proof` judge that before any answer is used. Importing this imports torch.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch

from hotdesk.frameworks.huggingface.pipelines.task import Parameters, Task, length_of
from hotdesk.worker.batching import proof, rules
from hotdesk.worker.batching.rules import Unsafe

# Between whole answers. The model itself is proved in float32, whatever its weights are.
_TOLERANCE, _HALF_PRECISION_TOLERANCE = 1e-4, 5e-2


class Checked:
    """`run` is called on the model's thread."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._proof = proof.Proof()
        self._recording: list[proof.Batch] | None = None
        self.off_because = rules.find_fault(task.network)
        is_half = any(weights.element_size() < 4 for weights in task.network.parameters())
        self._tolerance = _HALF_PRECISION_TOLERANCE if is_half else _TOLERANCE
        # With TF32, a GPU's convolutions round to three digits, and differently for each size.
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
            # The batcher halves a batch that fails, but cannot split one row's labels or windows.
            if len(rows) > 1 or not batches:
                raise
        batches.clear()
        return [self._task.run_alone(row, parameters) for row in rows]

    def _run_together(
        self, rows: list[Any], parameters: Parameters, batches: list[proof.Batch]
    ) -> list[Any] | None:
        """Fills `batches` with what the model is given. None: the answers are not proved."""
        self._recording = batches
        try:
            results = self._task.run(rows, copy.deepcopy(parameters))
        finally:
            self._recording = None

        def compare() -> str | None:
            at = min(range(len(rows)), key=lambda at: length_of(rows[at]))  # The most padded.
            alone = self._task.run_alone(rows[at], parameters)
            return None if _is_close(results[at], alone, self._tolerance) else "the answers differ"

        is_batch = batches or len(rows) > 1  # Even one row may be, of its labels or its windows.
        if is_batch and not self._proof.allows(frozenset(parameters), batches, compare):
            return None
        return results

    def _record(self, model: Any, name: str) -> None:
        original = getattr(model, name)

        @functools.wraps(original)
        def record(*args: Any, **kwargs: Any) -> Any:
            batches = self._recording
            if batches is None or not (batch := self._describe(model, original, kwargs)):
                return original(*args, **kwargs)
            batches.append(batch)
            output = original(*args, **kwargs)
            if batch.forward and len(batches) == 1:  # Those of many might not fit in memory.
                batch.outputs.extend(proof.tensors_in(output))
            return output

        setattr(model, name, record)

    def _describe(
        self, model: Any, method: Callable[..., Any], arguments: dict[str, Any]
    ) -> proof.Batch | None:
        """None for a single row."""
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
        if not all(lengths):  # The batcher then gives that row a run of its own.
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
        # Of two labels with nearly the same score, either may come first.
        keys = one.keys() & {"score", "scores"} or one.keys()
        return all(_is_close(one[key], other[key], tolerance) for key in keys)
    if isinstance(one, list) and isinstance(other, list) and len(one) == len(other):
        return all(_is_close(*pair, tolerance) for pair in zip(one, other, strict=True))
    return bool(one == other)
