"""Making sure that a model answers a row in a batch as it does alone.

Some architectures, ConvBERT and FNet among them, let padding into their answers, and nothing in a
model's files says so.
"""

from typing import Any

from hotdesk.frameworks.huggingface.pipelines.task import Parameters, Task, length_of

# A batch with little padding proves little, so it counts as one check, and a telling one as eight.
_CHECKS, _TELLING = 24, 8
_TOLERANCE, _HALF_PRECISION_TOLERANCE = 1e-3, 5e-2


class Checked:
    def __init__(self, task: Task) -> None:
        self._task = task
        self._checks_left = _CHECKS
        self.has_failed = False

    def run(self, rows: list[Any], parameters: Parameters) -> list[Any]:
        if not self.has_failed:
            results = self._task.run(rows, parameters)
            if len(rows) == 1 or self._checks_left <= 0 or self._holds(rows, parameters, results):
                return results
            self.has_failed = True
        return [self._task.run([row], parameters)[0] for row in rows]

    def _holds(self, rows: list[Any], parameters: Parameters, results: list[Any]) -> bool:
        """Tries the row with the most padding."""
        lengths = [length_of(row) for row in rows]
        self._checks_left -= _TELLING if max(lengths) >= 2 * min(lengths) else 1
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
