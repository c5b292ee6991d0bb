"""How long one more replica of a real model takes: a request comes while all are occupied."""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench import _model, _report
from bench._run import Figure, Run, Samples
from bench._servers import Server, start, wait_for

# Ray Serve by default takes over 30 s to want a replica. This is about the time to make one.
_AT_ONCE = {
    "target_ongoing_requests": 1,
    "upscale_delay_s": 0,
    "metrics_interval_s": 0.1,
    "look_back_period_s": 0.2,
}


def _add_replicas(server: Server, count: int) -> list[float]:
    server.first_answer(_model.BODY)
    seconds, holds = [], []
    # The folder goes first, which lets go of the replicas.
    with ThreadPoolExecutor(count) as clients, tempfile.TemporaryDirectory() as folder:
        for number in range(count):
            hold = Path(folder, str(number))
            holds.append(clients.submit(_model.ask, server, hold=str(hold)))
            wait_for("the newest replica to be occupied", hold.exists)
            sent = time.monotonic()
            _model.ask(server)
            seconds.append(time.monotonic() - sent)
    for held in holds:
        held.result()
    return seconds


def _measure(run: Run) -> None:
    count = 1 if run.quick else 3
    scaling = {"min_replicas": 1, "max_replicas": 1 + count, **_AT_ONCE}
    work = _model.work(max_ongoing_requests=1, autoscaling_config=scaling)

    samples: Samples = {}
    for name in run.contenders:
        with start(name, work) as server:
            samples[name] = _add_replicas(server, count)
    _report.table("One more DistilBERT replica, to its first answer: seconds", samples, digits=2)
    _report.target("hotdesk's time", _report.of(samples, "hotdesk"), at_most=0.5)


FIGURE = Figure(contenders=["hotdesk", "ray"], measure=_measure, prepare=_model.prepare)
