"""Making sure that a model answers a row in a batch as it does alone.

Some architectures, ConvBERT and FNet among them, let padding into their answers, and nothing in a
model's files says so.
"""

from typing import Any

from hotdesk.frameworks.huggingface.pipelines.task import Parameters, Task

_BATCHES_CHECKED = 3
_TOLERANCE, _HALF_PRECISION_TOLERANCE = 1e-3, 5e-2


def length_of(row: Any) -> int:
    """Characters, which are near enough to tokens for sorting. 0 for what is not padded."""
    if isinstance(row, tuple):
        return sum(map(length_of, row))
    return len(row) if isinstance(row, str) else 0


class Checked:
    def __init__(self, task: Task) -> None:
        self._task = task
        self._checks_left = _BATCHES_CHECKED
        self.has_failed = False

    def run(self, rows: list[Any], parameters: Parameters) -> list[Any]:
        if not self.has_failed:
            results = self._task.run(rows, parameters)
            if len(rows) == 1 or not self._checks_left or self._holds(rows, parameters, results):
                return results
            self.has_failed = True
        return [self._task.run([row], parameters)[0] for row in rows]

    def _holds(self, rows: list[Any], parameters: Parameters, results: list[Any]) -> bool:
        """Tries the row with the most padding. Texts of one length have none, and prove nothing."""
        lengths = [length_of(row) for row in rows]
        if min(lengths) == max(lengths) > 0:
            return True
        self._checks_left -= 1
        shortest = lengths.index(min(lengths))
        is_half = next(self._task.network.parameters()).element_size() < 4
        return _is_close(
            results[shortest],
            self._task.run([rows[shortest]], parameters)[0],
            _HALF_PRECISION_TOLERANCE if is_half else _TOLERANCE,
        )


def _is_close(one: Any, other: Any, tolerance: float) -> bool:
    one, other = (x.tolist() if hasattr(x, "tolist") else x for x in (one, other))
    if isinstance(one, float) and isinstance(other, float):
        return abs(one - other) <= tolerance * max(1, abs(other))
    if isinstance(one, dict) and isinstance(other, dict) and one.keys() == other.keys():
        return all(_is_close(one[key], other[key], tolerance) for key in one)
    if isinstance(one, list) and isinstance(other, list) and len(one) == len(other):
        return all(_is_close(*pair, tolerance) for pair in zip(one, other, strict=True))
    return bool(one == other)
