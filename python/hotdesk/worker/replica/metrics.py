"""Users' own metrics, which the core merges across replicas and shows on /metrics.

Any thread may record, at any time from the import on. A replica sends the core only what is new, so
counters and histograms outlive it, except for what it recorded in its last `_PERIOD_S`. Its gauges
go when it does. Metrics of one name are one metric, whichever deployment records them; the core
adds no label. src/telemetry/user_metrics.h has the limits.
"""

import asyncio
import bisect
import math
import os
import re
import threading
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from hotdesk.base import texts
from hotdesk.worker import _control, consumers

Labels = Mapping[str, str]
_Series = tuple[tuple[str, str], ...]

_PERIOD_S = 0.1
_UNSENT_SERIES_MAX = 1000  # For each metric. The core would keep no more.
_SERIES_IN_A_MESSAGE_MAX = 32  # With the longest labels, they still fit in a frame.
_TEXT_CHARACTERS_MAX = 256
_LABELS_MAX = 32
_BOUNDS_MAX = 128


class _Metric:
    def __init__(self, name: str, description: str, **shape: Any) -> None:
        if not re.fullmatch(r"[a-zA-Z_:][a-zA-Z0-9_:]{0,255}", name):
            raise ValueError(
                f"{name!r} cannot name a metric. Use up to 256 letters, digits and underscores"
            )
        self._definition = {"name": name, "help": _clean(description), **shape}


class Counter(_Metric):
    def __init__(self, name: str, description: str = "") -> None:
        """`name` is shown as it is, so end it with `_total`."""
        super().__init__(name, description, kind="counter")

    def add(self, amount: float, labels: Labels) -> None:
        if amount < 0:
            raise ValueError(f"a counter cannot go down, as {amount} would have it")
        if not math.isfinite(amount):
            return
        with _lock:
            _outbox().values(self, labels, 1)[0] += float(amount)


class Gauge(_Metric):
    def __init__(
        self, name: str, description: str = "", *, merge: Literal["sum", "min", "max"] = "sum"
    ) -> None:
        """`merge` says how the values of the running replicas are combined."""
        super().__init__(name, description, kind="gauge", merge=merge)

    def set(self, value: float, labels: Labels) -> None:
        if not math.isfinite(value):
            return
        with _lock:
            _outbox().values(self, labels, 1)[0] = float(value)


class Histogram(_Metric):
    def __init__(self, name: str, description: str = "", *, bounds: Iterable[float]) -> None:
        """`bounds` are the buckets' inclusive upper ends. One for infinity is implied."""
        self._bounds = sorted({float(bound) for bound in bounds if math.isfinite(bound)})
        if len(self._bounds) > _BOUNDS_MAX:
            raise ValueError(f"{name} has more than {_BOUNDS_MAX} buckets. Use fewer")
        super().__init__(name, description, kind="histogram", bounds=self._bounds)

    def observe(self, value: float, labels: Labels) -> None:
        if not math.isfinite(value):
            return
        with _lock:
            values = _outbox().values(self, labels, len(self._bounds) + 2)
            values[bisect.bisect_left(self._bounds, value)] += 1
            values[-1] += float(value)


class _Outbox:
    """What one replica has yet to send to the core. Only its loop's thread may use its socket."""

    def __init__(self) -> None:
        self.loop: asyncio.AbstractEventLoop | None = None
        self._unsent: dict[_Metric, dict[_Series, list[float]]] = {}
        self._dropped = 0
        self._is_due = False

    def values(self, metric: _Metric, labels: Labels, count: int) -> list[float]:
        if not self._is_due and self.loop and not self.loop.is_closed():
            self._is_due = True
            self.loop.call_soon_threadsafe(self._send_and_pause)
        unsent, series = self._unsent.setdefault(metric, {}), tuple(sorted(labels.items()))
        if series in unsent:
            return unsent[series]
        values = [0.0] * count
        if len(unsent) < _UNSENT_SERIES_MAX and len(series) <= _LABELS_MAX:
            unsent[series] = values
        else:
            self._dropped += 1
        return values

    def send(self) -> None:
        with _lock:
            unsent, self._unsent = self._unsent, {}
            dropped, self._dropped = self._dropped, 0
        for metric, all_series in unsent.items():
            rows = [
                [{_clean(name): _clean(value) for name, value in series}, values]
                for series, values in all_series.items()
                if all(map(math.isfinite, values))
            ]
            for start in range(0, len(rows), _SERIES_IN_A_MESSAGE_MAX):
                some = rows[start : start + _SERIES_IN_A_MESSAGE_MAX]
                _control.send("metric", **metric._definition, series=some)
        if dropped:
            _control.send("metric", dropped=dropped)

    def _send_and_pause(self) -> None:
        with _lock:
            self._is_due = bool(self._unsent)
        if self._is_due:
            asyncio.get_running_loop().call_later(_PERIOD_S, self._send_and_pause)
            self.send()


_lock = threading.RLock()  # A finaliser may record while its thread is recording.
_outboxes: dict[int, _Outbox] = {}  # By consumer index.


def _outbox() -> _Outbox:
    index = consumers.index()
    return _outboxes.get(index) or _outboxes.setdefault(index, _Outbox())


def _clean(text: object) -> str:
    return texts.cut(str(text), _TEXT_CHARACTERS_MAX)


def _forget_after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    _outboxes.clear()


def start(loop: asyncio.AbstractEventLoop) -> None:
    """Starts sending. Call it on each consumer's own thread, as for `flush`."""
    os.register_at_fork(after_in_child=_forget_after_fork)
    _outbox().loop = loop
    flush()


def flush() -> None:
    _outbox().send()
