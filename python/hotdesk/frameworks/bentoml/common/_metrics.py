"""Records BentoML's request metrics, and whatever user code records with prometheus_client.

Both go to the core, which merges them across replicas as prometheus_client would.
"""

import functools
import http.client
import os
import socket
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any
from urllib.parse import quote

from hotdesk.base.import_hooks import replacing
from hotdesk.worker import calls
from hotdesk.worker.replica import metrics

_SCRAPE_TIMEOUT_S = 10
_OTHER_PATHS_MAX = 32  # Caps non-API paths as labels, or a client could use up a metric's series.

app_name = ""  # The app whose metrics `scrape` asks for.


class Traffic:
    """The request metrics of one service, API server or runner."""

    def __init__(
        self,
        namespace: str,
        labels: dict[str, str],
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
        self._other_paths: set[str] = set()  # Non-API paths seen so far, such as a mounted app's.
        self._running = dict.fromkeys(endpoints, 0)
        for endpoint in self._running:  # Start at 0, or Prometheus misses the first request.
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

    def record_batch(self, method: str, rows: int) -> None:
        self._batch_rows.observe(rows, {**self._worker, "method_name": method})


def scrape() -> bytes:
    """Asks the core for the app's merged metrics, and blocks until it answers."""
    connection = http.client.HTTPConnection("localhost")
    with socket.socket(socket.AF_UNIX) as connection.sock:
        connection.sock.settimeout(_SCRAPE_TIMEOUT_S)
        connection.sock.connect(calls.control_path() or "")
        connection.request("GET", f"/metrics?app={quote(app_name, safe='')}")
        return connection.getresponse().read()


# ---- prometheus_client ----


def mirror(module: Any) -> None:
    """Patches `prometheus_client.metrics`, so that each update also goes to the core."""

    def add(metric: Any, amount: float = 1, *_: Any, **__: Any) -> None:
        _mirror_of(metrics.Counter, metric, "_total").add(amount, _labels_of(metric))

    def observe(metric: Any, amount: float, *_: Any, **__: Any) -> None:
        # A Summary has no bounds, so it becomes a histogram with only a sum and a count.
        bounds = tuple(getattr(metric, "_upper_bounds", ()))
        _mirror_of(metrics.Histogram, metric, bounds=bounds).observe(amount, _labels_of(metric))

    def show(metric: Any, *_: Any, **__: Any) -> None:
        mode, labels = metric._multiprocess_mode.removeprefix("live"), _labels_of(metric)
        if mode == "all":
            labels["pid"] = str(os.getpid())
        merge = mode if mode in ("sum", "min") else "max"
        _mirror_of(metrics.Gauge, metric, merge=merge).set(metric._value.get(), labels)

    _after(module.Counter, "_metric_init", lambda metric: add(metric, 0))
    _after(module.Counter, "inc", add)
    _after(module.Histogram, "observe", observe)
    _after(module.Summary, "observe", observe)
    for name in "inc", "dec", "set":
        _after(module.Gauge, name, show)


def _after(kind: type, name: str, then: Callable[..., None]) -> None:
    original = getattr(kind, name)

    @replacing(kind, name)
    def both(*args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        then(*args, **kwargs)


def _mirror_of(kind: type, metric: Any, suffix: str = "", **shape: Any) -> Any:
    return _make(kind, metric._name + suffix, metric._documentation, **shape)


@functools.cache
def _make(kind: type, name: str, description: str, **shape: Any) -> Any:
    return kind(name, description, **shape)


def _labels_of(metric: Any) -> dict[str, str]:
    return dict(zip(metric._labelnames, metric._labelvalues, strict=False))
