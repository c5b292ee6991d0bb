"""BentoML's own metrics under their own names, and whatever users record with prometheus_client.

Both go to the core, which merges them across replicas as BentoML's folder of shared files would.
"""

import functools
import http.client
import os
import socket
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any
from urllib.parse import quote

from hotdesk.base.import_hooks import after_import
from hotdesk.worker import calls
from hotdesk.worker.replica import metrics

_SCRAPE_TIMEOUT_S = 10
_OTHER_PATHS_MAX = 32  # Or any client could use up the series that a metric may have.

app_name = ""  # Whose metrics `scrape` asks for.


class Traffic:
    """Of one service, API server or runner."""

    def __init__(
        self,
        namespace: str,
        labels: dict[str, str],
        *,
        endpoints: Iterable[str],
        buckets: Sequence[float],
        rank: int,
    ) -> None:
        self._labels = labels
        self._worker = {**labels, "worker_index": str(rank + 1)}
        self._total = metrics.Counter(f"{namespace}_request_total", "Requests answered")
        self._duration = metrics.Histogram(
            f"{namespace}_request_duration_seconds", "Time in a replica", bounds=buckets
        )
        self._in_progress = metrics.Gauge(f"{namespace}_request_in_progress", "Requests running")
        self._batch_rows = metrics.Histogram(
            f"{namespace}_adaptive_batch_size", "Rows in a batch", bounds=(2**n for n in range(11))
        )
        self._other_paths: set[str] = set()  # Such as those of a mounted app.
        self._running = dict.fromkeys(endpoints, 0)
        for endpoint in self._running:  # A rate needs a sample from before the first request.
            for status in "200", "500":
                self._total.add(0, {**labels, "endpoint": endpoint, "http_response_code": status})

    def begin(self, endpoint: str) -> float:
        self._count(endpoint, +1)
        return time.perf_counter()

    def end(self, endpoint: str, status: int, began: float) -> None:
        self._count(endpoint, -1)
        if endpoint not in self._running and endpoint not in self._other_paths:
            if status == 404 or len(self._other_paths) == _OTHER_PATHS_MAX:
                endpoint = "other"
            else:
                self._other_paths.add(endpoint)
        labels = {**self._labels, "endpoint": endpoint, "http_response_code": str(status)}
        self._total.add(1, labels)
        self._duration.observe(time.perf_counter() - began, labels)

    def _count(self, endpoint: str, change: int) -> None:
        if endpoint in self._running:
            self._running[endpoint] += change
            self._in_progress.set(self._running[endpoint], {**self._labels, "endpoint": endpoint})

    def note_batch(self, method: str, rows: int) -> None:
        self._batch_rows.observe(rows, {**self._worker, "method_name": method})


def batch_noter(traffic: Traffic | None, method: str) -> Callable[[int], None]:
    return functools.partial(traffic.note_batch, method) if traffic else lambda rows: None


def scrape() -> bytes:
    """The app's merged metrics. It blocks."""
    connection = http.client.HTTPConnection("localhost")
    with socket.socket(socket.AF_UNIX) as connection.sock:
        connection.sock.settimeout(_SCRAPE_TIMEOUT_S)
        connection.sock.connect(calls.control_path() or "")
        connection.request("GET", f"/metrics?app={quote(app_name, safe='')}")
        return connection.getresponse().read()


# ---- prometheus_client ----


def follow_prometheus_client() -> None:
    """Before the user's import. `bentoml.metrics` is prometheus_client too."""
    after_import("prometheus_client.metrics", _follow)


def _follow(module: Any) -> None:
    def add(theirs: Any, amount: float = 1, *_: Any, **__: Any) -> None:
        _twin(metrics.Counter, theirs, "_total").add(amount, _labels_of(theirs))

    def observe(theirs: Any, amount: float, *_: Any, **__: Any) -> None:
        # A summary has only a sum and a count.
        bounds = tuple(getattr(theirs, "_upper_bounds", ()))
        _twin(metrics.Histogram, theirs, bounds=bounds).observe(amount, _labels_of(theirs))

    def show(theirs: Any, *_: Any, **__: Any) -> None:
        mode, labels = theirs._multiprocess_mode.removeprefix("live"), _labels_of(theirs)
        if mode == "all":
            labels["pid"] = str(os.getpid())
        merge = mode if mode in ("sum", "min") else "max"
        _twin(metrics.Gauge, theirs, merge=merge).set(theirs._value.get(), labels)

    _after(module.Counter, "_metric_init", lambda theirs: add(theirs, 0))
    _after(module.Counter, "inc", add)
    _after(module.Histogram, "observe", observe)
    _after(module.Summary, "observe", observe)
    for name in "inc", "dec", "set":
        _after(module.Gauge, name, show)


def _after(kind: type, name: str, then: Callable[..., None]) -> None:
    original = getattr(kind, name)

    @functools.wraps(original)
    def both(*args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        then(*args, **kwargs)

    setattr(kind, name, both)


def _twin(kind: type, theirs: Any, suffix: str = "", **shape: Any) -> Any:
    return _make(kind, theirs._name + suffix, theirs._documentation, **shape)


@functools.cache
def _make(kind: type, name: str, description: str, **shape: Any) -> Any:
    return kind(name, description, **shape)


def _labels_of(theirs: Any) -> dict[str, str]:
    return dict(zip(theirs._labelnames, theirs._labelvalues, strict=False))
