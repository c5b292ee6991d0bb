"""What the server itself costs: one replica that sends back the 100 bytes it was sent."""

import json
import math

from bench import _report, _wrk
from bench._errors import BenchError
from bench._run import Figure, Run, Samples
from bench._servers import CONTENDERS, Server, Work

_BODY = b'{"text":"%s"}' % (b"x" * 89)


def sample(run: Run, work: Work) -> dict[str, Samples]:
    """Requests a second: "lone" at one connection, and "busy" at 64."""
    seconds = 1 if run.quick else 2

    def load(server: Server, _round: int) -> dict[str, float]:
        if (answer := server.first_answer(_BODY)) != json.loads(_BODY):
            raise BenchError(f"the echo was {answer!r}")
        _wrk.requests_per_s(server, _BODY, connections=4, seconds=1)  # To warm up.
        # The lone client goes first, as wrk leaves a backlog behind when it stops.
        return {
            "lone": _wrk.requests_per_s(server, _BODY, connections=1, seconds=seconds),
            "busy": _wrk.requests_per_s(server, _BODY, connections=64, seconds=seconds),
        }

    return run.sample(work, load)


def _measure(run: Run) -> None:
    samples = sample(run, Work("echo"))
    busy = samples["busy"]
    _report.table("Echo, 64 connections: requests/s", busy)
    ours = _report.of(busy, "hotdesk")
    bare = [_report.of(busy, name) for name in ("uvicorn", "granian")]
    best = math.nan if any(map(math.isnan, bare)) else max(bare)
    _report.target("hotdesk / the better of uvicorn and granian", ours / best, at_least=1)
    _report.target("hotdesk / Ray Serve", ours / _report.of(busy, "ray"), at_least=100)
    _report.table("Echo, one connection: requests/s", samples["lone"])


FIGURE = Figure(contenders=list(CONTENDERS), measure=_measure)
