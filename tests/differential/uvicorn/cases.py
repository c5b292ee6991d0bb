"""uvicorn, with httptools, uvloop and websockets: what the app sees, and what its client sees."""

import os
import signal

from differential import Difference, Run, Suite
from differential.uvicorn import leaving, protocol, stopping


def _run(target, cases, *, ready=("/pid",), workers=1):
    theirs, ours = ["uvicorn", target, "--port={port}"], [target]
    if workers > 1:
        theirs.append(f"--workers={workers}")
        ours.append(f"--replicas={workers}")
    return Run(theirs=theirs, ours=ours, ready=ready, cases=cases)


def _alone(name, target, case, **options):
    return {name: _run(target, {name: case}, **options)}


def _control_c(process):
    os.killpg(process.pid, signal.SIGINT)


_RUNS = {
    "raw": _run("raw:app", {**leaving.RAW, **protocol.RAW}),
    "frameworks": _run("api:app", {**leaving.FRAMEWORKS, **protocol.FRAMEWORKS}),
    "workers": _run("workers:app", stopping.WORKERS, workers=2),
    "SIGTERM": _run("busy:app", stopping.busy("SIGTERM", lambda process: process.terminate())),
    "Ctrl-C": _run("busy:app", stopping.busy("Ctrl-C", _control_c)),
    **_alone("a second SIGINT", "lifespans:ordinary", stopping.second_signal),
    **_alone("a failed start-up", "lifespans:fails_to_start", stopping.failed_start, ready=()),
    **_alone("a slow start-up", "lifespans:slow", stopping.slow_start, ready=()),
    **_alone("a stop during start-up", "lifespans:slow", stopping.stop_during_start, ready=()),
    **_alone(
        "a failed shutdown", "lifespans:fails_to_stop", stopping.serve_and_stop(signal.SIGINT)
    ),
    **_alone("no lifespan", "lifespans:unsupported", stopping.serve_and_stop(signal.SIGINT)),
    **_alone(
        "a lifespan that dies",
        "lifespans:dies_while_serving",
        stopping.serve_and_stop(signal.SIGINT),
    ),
    **_alone(
        "a SIGTERM handler set at import",
        "early_handler:app",
        stopping.serve_and_stop(signal.SIGTERM),
    ),
    **_alone(
        "a chained SIGTERM handler",
        "lifespans:chains_a_handler",
        stopping.told_by_a_signal(signal.SIGTERM),
    ),
    **_alone(
        "SIGTERM to the worker", "lifespans:ordinary", stopping.signal_to_the_worker(signal.SIGTERM)
    ),
}

_NO_CLOSE = "The connection was lost with no close frame, for which RFC 6455 has 1006"
_ENDS_ITSELF = "uvicorn raises SIGTERM again, which kills it before Python's own exit"

_ON_PURPOSE = {
    "scope: added headers": Difference(["x-request-id"], "Every request has an id"),
    "OPTIONS *": Difference(404, "It names no route prefix, and so no app"),
    "a client leaves in mid-upload": Difference(
        [], "The app is called once the whole body has arrived, so it begins nothing"
    ),
    "a line break in a header": Difference(500, "Both refuse the reply, and hotdesk says so"),
    "a client leaves: a WebSocket, and its code": Difference(
        ["began", [1006, ""], "ended"], _NO_CLOSE
    ),
    "WebSocket open-return": Difference([1000, ""], "uvicorn hangs up with no close frame"),
    "WebSocket open-SystemExit": Difference(
        [1011, "Server error."], "uvicorn hangs up with no close frame"
    ),
    "SIGTERM: pools and threads": Difference([["began", "ended"]] * 5, _ENDS_ITSELF),
    "SIGTERM: threads in loops": Difference([["began", "ended"]] * 2, _ENDS_ITSELF),
    "SIGTERM: a task that never ends": Difference(
        ["began", "ended by CancelledError"], _ENDS_ITSELF
    ),
    "SIGTERM: exit handlers": Difference(["exit handler"], _ENDS_ITSELF),
    "SIGTERM: the exit status": Difference(0, _ENDS_ITSELF),
}

SUITE = Suite(
    requirements=[
        *("uvicorn==0.58.0", "httptools", "uvloop", "websockets"),
        *("fastapi", "numpy", "python-multipart", "sse-starlette"),
    ],
    runs=_RUNS,
    on_purpose=_ON_PURPOSE,
)
