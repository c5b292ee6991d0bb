"""From the command to a real model's first answer, beside a script with no server."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bench import _chart, _model, _report, _servers
from bench._errors import BenchError
from bench._run import Figure, Run, Samples
from bench._servers import Work


def _time_server(work: Work) -> float:
    with _servers.start("hotdesk", work) as server:
        server.first_answer(_model.BODY)
        seconds = time.monotonic() - server.started_at
        _model.ask(server)
    return seconds


def _time_script(work: Work) -> float:
    """Until it prints. Its exit takes a second more."""
    command = [sys.executable, "-m", f"bench.apps.{work.app}.script", "A pleasure to use."]
    with tempfile.TemporaryDirectory() as home:
        env = {**_servers.environment("hotdesk", Path(home)), **work.env}
        began = time.monotonic()
        with subprocess.Popen(
            command, env=env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
        ) as script:
            assert script.stdout
            label = script.stdout.readline().strip()
            seconds = time.monotonic() - began
    if label != "POSITIVE":
        raise BenchError(f"{' '.join(command)} printed {label!r}")
    return seconds


def _measure(run: Run) -> None:
    work = _model.work()
    _time_script(work)  # So that neither pays for reading the files from the disk.
    seconds: Samples = {"hotdesk": [], "script": []}
    for _ in range(1 if run.quick else 3):
        seconds["hotdesk"].append(_time_server(work))
        seconds["script"].append(_time_script(work))
    _report.table("From the command to DistilBERT's first answer: seconds", seconds, digits=2)
    ratio = _report.of(seconds, "hotdesk") / _report.of(seconds, "script")
    _report.target("hotdesk / a plain script", ratio, at_most=1.2)
    _chart.add("Time to DistilBERT's first answer", seconds, is_rate=False)


FIGURE = Figure(contenders=["hotdesk"], measure=_measure, prepare=_model.prepare)
