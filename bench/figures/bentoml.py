"""The same BentoML services, under `bentoml serve` and under hotdesk."""

import os

from bench import _peers, _report, _waits
from bench._run import Figure, Run
from bench._servers import Server, Work
from bench.apps.uneven.work import REPLICAS
from bench.figures import echo

_CONTENDERS = ["hotdesk", "bentoml"]
_RUNNERS_CONFIG = (
    f"api_server.workers={REPLICAS} runners.workers_per_resource={REPLICAS} "
    "api_server.logging.access.enabled=false runners.logging.access.enabled=false"
)


def _prepare(contenders: list[str]) -> None:
    _peers.install(["bentoml"])


def _work(app: str, **env: str) -> Work:
    """hotdesk imports the peer's own copy of BentoML."""
    packages = next(_peers.programs("bentoml").parent.glob("lib/python*/site-packages"))
    env["PYTHONPATH"] = f"{_peers.ROOT}{os.pathsep}{packages}"
    return Work(app, env=env, target=f"bench.apps.{app}.bento:App")


def _measure_echo(run: Run) -> None:
    samples = echo.sample(run, _work("echo"))
    busy = samples["busy"]
    _report.table("A BentoML echo service, 64 connections: requests/s", busy)
    ratio = _report.of(busy, "hotdesk") / _report.of(busy, "bentoml")
    _report.target("hotdesk / BentoML", ratio, at_least=2)
    _report.table("The same, one connection: requests/s", samples["lone"])


def _measure_queue(run: Run) -> None:
    def wait(server: Server, round_number: int) -> dict[str, float]:
        count = 150 if run.quick else 900
        return _waits.measure([server], replicas=REPLICAS, seed=round_number, count=count)

    samples = run.sample(_work("runners", BENTOML_CONFIG_OPTIONS=_RUNNERS_CONFIG), wait, rounds=1)
    title = f"p99 wait at {_waits.LOAD:.0%} load on {REPLICAS} runner workers: ms"
    _report.table(title, samples["ms"])
    _report.table("The same, over an ideal single queue's", samples["ratio"], digits=2)
    _report.target("hotdesk / ideal", _report.of(samples["ratio"], "hotdesk"), at_most=1.1)


ECHO = Figure(contenders=_CONTENDERS, measure=_measure_echo, prepare=_prepare)
QUEUE = Figure(contenders=_CONTENDERS, measure=_measure_queue, prepare=_prepare)
