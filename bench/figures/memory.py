"""What ten replicas of a real model cost beside one, once every one of them has had traffic."""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from bench import _chart, _model, _processes, _report
from bench._errors import BenchError
from bench._run import Figure, Run, Samples
from bench._servers import Server

_REQUESTS_EACH = 10
_BURSTS_MAX = 200


def _use_every_replica(server: Server, replicas: int) -> None:
    server.first_answer(_model.BODY)
    answered: Counter[int] = Counter()
    with ThreadPoolExecutor(3 * replicas) as clients:
        for _ in range(_BURSTS_MAX):
            answered.update(clients.map(_model.ask, [server] * 3 * replicas))
            if len(answered) < replicas:
                time.sleep(1)  # Leaves the cores to those that are still starting.
            elif min(answered.values()) >= _REQUESTS_EACH:
                return
    raise BenchError(f"of {replicas} replicas, these answered: {dict(answered)}")


def _weigh(run: Run, replicas: int, stored_as: str, flags: list[str]) -> Samples:
    def weigh(server: Server, _round: int) -> dict[str, float]:
        _use_every_replica(server, replicas)
        return {"mib": _processes.pss_bytes(server.process.pid) / 2**20}

    work = _model.work(stored_as=stored_as, flags=flags, num_replicas=replicas)
    # A busy minute changes no one's memory, so more rounds would say nothing more.
    return run.sample(work, weigh, rounds=1)["mib"]


def _measure(run: Run) -> None:
    many = 2 if run.quick else 10
    for weights, stored_as, flags in (
        ("mapped from a file", "float32", []),
        ("converted on load, with --share-weights", "float16", ["--share-weights"]),
    ):
        one, all_ = (_weigh(run, count, stored_as, flags) for count in (1, many))
        _report.table(f"DistilBERT, weights {weights}. One replica: MiB of PSS", one)
        _report.table(f"The same, {many} replicas", all_)
        ours = _report.of(all_, "hotdesk")
        _report.target(
            f"hotdesk's {many} / its one", ours / _report.of(one, "hotdesk"), at_most=1.6
        )
        _report.target("hotdesk / Ray Serve", ours / _report.of(all_, "ray"), at_most=0.25)
        _chart.add(" ".join([f"Memory of {many} DistilBERTs", *flags]), all_, is_rate=False)


FIGURE = Figure(contenders=["hotdesk", "ray"], measure=_measure, prepare=_model.prepare)
