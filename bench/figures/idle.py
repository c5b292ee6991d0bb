"""What a server costs with no requests, while it watches a GPU. The driver is simulated."""

import time

from bench import _processes, _report, _simulated
from bench._run import Figure, Run
from bench._servers import Server


def _measure(run: Run) -> None:
    seconds = 2 if run.quick else 10  # Long enough to take in a round of health checks.

    def watch(server: Server, _round: int) -> dict[str, float]:
        server.first_answer(b"{}", "/a")
        server.post(b"{}", "/b")
        before_s, began = _processes.cpu_s(server.process.pid), time.monotonic()
        time.sleep(seconds)
        used_s = _processes.cpu_s(server.process.pid) - before_s
        return {"percent": 100 * used_s / (time.monotonic() - began)}

    with _simulated.work() as work:
        share = run.sample(work, watch, rounds=1)["percent"]
    _report.table("Simulated: an idle server with two GPU replicas: % of a core", share, digits=3)
    _report.target("hotdesk's share", _report.of(share, "hotdesk"), at_most=0.5)


FIGURE = Figure(contenders=["hotdesk"], measure=_measure)
