"""How long uneven requests wait for one of three replicas, against the best that a queue can do.

Arrivals are Poisson and do not wait for answers. In one round, all get the same trace.
"""

import heapq
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import mean, quantiles
from typing import NamedTuple

from bench import _report
from bench._errors import BenchError
from bench._run import Figure, Run
from bench._servers import Server, Work
from bench.apps.uneven.work import REPLICAS

# A user's eleven Whisper transcriptions, which are played 20 times as fast.
_WHISPER_S = 1.38, 2.31, 0.57, 1.71, 0.74, 1.34, 0.62, 0.47, 0.76, 2.19, 5.71
_WORK_S = [seconds / 20 for seconds in _WHISPER_S]
_LOAD = 0.8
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


def _warm_up(server: Server, clients: ThreadPoolExecutor) -> None:
    server.first_answer(b'{"seconds":0}')
    pids: set[int] = set()
    for _ in range(_WARM_UPS_MAX):
        burst = [clients.submit(_call, server, 0.05) for _ in range(2 * REPLICAS)]
        pids.update(call.result().pid for call in burst)
        if len(pids) >= REPLICAS:
            return
    raise BenchError(f"only {len(pids)} of {REPLICAS} replicas ever answered")


def _play(server: Server, *, seed: int, count: int) -> list[_Call]:
    chance = random.Random(seed)
    with ThreadPoolExecutor(_CLIENTS_MAX) as clients:
        _warm_up(server, clients)
        calls, due = [], time.monotonic()
        for _ in range(count):
            due += chance.expovariate(_LOAD * REPLICAS / mean(_WORK_S))
            time.sleep(max(0, due - time.monotonic()))
            calls.append(clients.submit(_call, server, chance.choice(_WORK_S)))
    return sorted(call.result() for call in calls)


def _ideal_waits(calls: list[_Call]) -> list[float]:
    """The same arrivals and run times in one first-in-first-out queue that costs nothing."""
    free_at, waits = [0.0] * REPLICAS, []
    for call in calls:
        started = max(call.sent, free_at[0])
        heapq.heapreplace(free_at, started + call.ended - call.started)
        waits.append(started - call.sent)
    return waits


def _p99(values: list[float]) -> float:
    return quantiles(values, n=100, method="inclusive")[-1]


def _measure(run: Run) -> None:
    def wait(server: Server, round_number: int) -> dict[str, float]:
        calls = _play(server, seed=round_number, count=150 if run.quick else 900)
        seen = _p99([call.started - call.sent for call in calls])
        return {"ms": seen * 1000, "ratio": seen / _p99(_ideal_waits(calls))}

    # Each is judged against the ideal for the very same arrivals, so one trace is enough.
    samples = run.sample(Work("uneven"), wait, rounds=1)
    _report.table(f"p99 wait at {_LOAD:.0%} load on {REPLICAS} replicas: ms", samples["ms"])
    _report.table("The same, over an ideal single queue's", samples["ratio"], digits=2)
    _report.target("hotdesk / ideal", _report.of(samples["ratio"], "hotdesk"), at_most=1.1)


FIGURE = Figure(contenders=["hotdesk", "ray", "bentoml", "litserve"], measure=_measure)
