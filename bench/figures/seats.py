"""How soon a GPU changes hands. The driver is simulated, so these are hotdesk's delays alone."""

import time

from bench import _report, _simulated
from bench._run import Figure, Run
from bench._servers import Server
from bench.apps.seats import LOAD_S

_BUSY_S = 3  # Before the parked app is asked.


def _hand_over(server: Server, _round: int) -> dict[str, float]:
    server.first_answer(b"{}", "/a")
    with _simulated.busy(server, "/a"):
        pass
    with _simulated.busy(server, "/b") as taken_s:
        time.sleep(_BUSY_S)
        sent = time.monotonic()
        server.post(b"{}", "/a")
        return {"taken": taken_s, "woken": time.monotonic() - sent}


def _measure(run: Run) -> None:
    with _simulated.work() as work:
        samples = run.sample(work, _hand_over)
    taken, woken = samples["taken"], samples["woken"]
    _report.table(
        "Simulated: a busy app serves on both seats of an idle one: seconds", taken, digits=2
    )
    over_s = _report.of(taken, "hotdesk") - LOAD_S
    _report.target(f"that, less its load time of {LOAD_S} s,", over_s, at_most=4)
    _report.table("Simulated: a parked app answers while another is busy: seconds", woken, digits=2)
    _report.target("hotdesk's time", _report.of(woken, "hotdesk"), at_most=1.5)


FIGURE = Figure(contenders=["hotdesk"], measure=_measure)
