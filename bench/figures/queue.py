"""How long uneven requests wait for one of three replicas."""

from bench import _chart, _report, _waits
from bench._run import Figure, Run
from bench._servers import Server, Work
from bench.apps.uneven.work import REPLICAS


def _measure(run: Run) -> None:
    def wait(server: Server, round_number: int) -> dict[str, float]:
        count = 150 if run.quick else 900
        return _waits.measure([server], replicas=REPLICAS, seed=round_number, count=count)

    # Each is judged against the ideal for the very same arrivals, so one trace is enough.
    samples = run.sample(Work("uneven"), wait, rounds=1)
    _report.table(f"p99 wait at {_waits.LOAD:.0%} load on {REPLICAS} replicas: ms", samples["ms"])
    _report.table("The same, over an ideal single queue's", samples["ratio"], digits=2)
    _report.target("hotdesk / ideal", _report.of(samples["ratio"], "hotdesk"), at_most=1.1)
    _chart.add("p99 wait for uneven requests", samples["ms"], is_rate=False)


FIGURE = Figure(contenders=["hotdesk", "ray", "ray-tuned", "bentoml", "litserve"], measure=_measure)
