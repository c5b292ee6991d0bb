"""How long uneven requests wait for a replica, against the best that a queue can do.

Arrivals are Poisson and do not wait for answers. One seed gives all the same trace.
"""

import heapq
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import mean, quantiles
from typing import NamedTuple

from bench._errors import BenchError
from bench._servers import Server

# A user's eleven Whisper transcriptions, which are played 20 times as fast.
_WHISPER_S = 1.38, 2.31, 0.57, 1.71, 0.74, 1.34, 0.62, 0.47, 0.76, 2.19, 5.71
_WORK_S = [seconds / 20 for seconds in _WHISPER_S]
LOAD = 0.8
_CLIENTS_MAX = 256
_WARM_UPS_MAX = 500


class _Call(NamedTuple):
    """Times are on the monotonic clock, which all processes share."""

    sent: float
    started: float
    ended: float
    pid: int


def _call(server: Server, seconds: float) -> _Call:
    sent = time.monotonic()
    return _Call(sent=sent, **server.post(json.dumps({"seconds": seconds}).encode()))


def _warm_up(servers: list[Server], replicas: int, clients: ThreadPoolExecutor) -> None:
    for server in servers:
        server.first_answer(b'{"seconds":0}')
    pids: set[int] = set()
    for _ in range(_WARM_UPS_MAX):
        burst = [clients.submit(_call, server, 0.05) for server in servers * (2 * replicas)]
        pids.update(call.result().pid for call in burst)
        if len(pids) >= replicas:
            return
    raise BenchError(f"only {len(pids)} of {replicas} replicas ever answered")


def _play(servers: list[Server], replicas: int, *, seed: int, count: int) -> list[_Call]:
    chance, choice = random.Random(seed), random.Random(~seed).choice
    with ThreadPoolExecutor(_CLIENTS_MAX) as clients:
        _warm_up(servers, replicas, clients)
        calls, due = [], time.monotonic()
        for _ in range(count):
            due += chance.expovariate(LOAD * replicas / mean(_WORK_S))
            time.sleep(max(0, due - time.monotonic()))
            calls.append(clients.submit(_call, choice(servers), chance.choice(_WORK_S)))
    return sorted(call.result() for call in calls)


def _ideal_waits(calls: list[_Call], replicas: int) -> list[float]:
    """The same arrivals and run times in one first-in-first-out queue that costs nothing."""
    free_at, waits = [0.0] * replicas, []
    for call in calls:
        started = max(call.sent, free_at[0])
        heapq.heapreplace(free_at, started + call.ended - call.started)
        waits.append(started - call.sent)
    return waits


def _p99(values: list[float]) -> float:
    return quantiles(values, n=100, method="inclusive")[-1]


def measure(servers: list[Server], *, replicas: int, seed: int, count: int) -> dict[str, float]:
    """The p99 wait, as `ms` and a `ratio` to the ideal. Each request goes to a random server."""
    calls = _play(servers, replicas, seed=seed, count=count)
    seen = _p99([call.started - call.sent for call in calls])
    return {"ms": seen * 1000, "ratio": seen / _p99(_ideal_waits(calls, replicas))}
