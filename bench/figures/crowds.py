"""Whether a request costs more, and memory grows out of proportion, when there is much of a thing.

Each figure is taken at a tenth of its size and at all of it.
"""

import contextlib
import json
import os
import resource
import socket
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import NamedTuple

from bench import _processes, _report, _servers, _wrk
from bench._errors import BenchError
from bench._run import Figure, Run, Samples
from bench._servers import HOST, Server, Work
from bench.figures.echo import BODY

_REQUEST = b"POST /%s HTTP/1.1\r\nHost: bench\r\nContent-Length: %d\r\n\r\n%s"
_PORTS_EACH = 5000  # Of one source address.


class _Cost(NamedTuple):
    cpu_us: float  # Of a request, in all of the server's processes.
    added_bytes: float


def _report_growth(run: Run, things: str, most: int, measure: Callable[[int], _Cost]) -> None:
    most //= 10 if run.quick else 1
    costs = {count: measure(count) for count in (most // 10, most)}
    cpu_us: Samples = {f"{count:,}": [cost.cpu_us] for count, cost in costs.items()}
    kib: Samples = {
        f"{count:,}": [cost.added_bytes / count / 1024] for count, cost in costs.items()
    }
    for title, samples in ("CPU time for a request: µs", cpu_us), ("memory for each: KiB", kib):
        _report.table(f"With this many {things}, {title}", samples, digits=1)
        (few,), (many,) = samples.values()
        _report.target("the larger / the smaller", many / few, at_most=1.25)


def _cpu_us_for_an_echo(server: Server) -> float:
    def once() -> float:
        before_s = _processes.cpu_s(server.process.pid)
        rate = _wrk.requests_per_s(server, BODY, connections=64, seconds=1)
        return (_processes.cpu_s(server.process.pid) - before_s) / rate * 1e6

    return median(once() for _ in range(9))


def _bytes(server: Server) -> int:
    """Our share of a library's pages would move with what else is running."""
    return _processes.pss_bytes(server.process.pid, with_files=False)


def _warm_bytes(server: Server) -> int:
    server.first_answer(BODY)
    _wrk.requests_per_s(server, BODY, connections=64, seconds=1)
    return _bytes(server)


# ---- Routes ----


@contextlib.contextmanager
def _serve_routes(count: int) -> Iterator[Server]:
    """Each is an app. All but the one at `/` have no replica until they are asked."""
    app = {"import_path": "bench.apps.echo.serve:app"}
    unused = {"name": "Echo", "autoscaling_config": {"min_replicas": 0, "initial_replicas": 0}}
    others = [
        {**app, "name": f"app{n}", "route_prefix": f"/{n}", "deployments": [unused]}
        for n in range(1, count)
    ]
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "serve.yaml")
        config.write_text(json.dumps({"applications": [app, *others]}))
        with _servers.start("hotdesk", Work("echo", target=str(config))) as server:
            server.first_answer(BODY, f"/{count - 1}")
            yield server


def _measure_routes(run: Run) -> None:
    with _serve_routes(1) as server:
        one_bytes = _warm_bytes(server)

    def measure(count: int) -> _Cost:
        with _serve_routes(count) as server:
            added_bytes = _warm_bytes(server) - one_bytes
            return _Cost(_cpu_us_for_an_echo(server), added_bytes)

    _report_growth(run, "routes", 1000, measure)


# ---- Connections ----


def _connections_max() -> int:
    """What the server will take for one app, which leaves room for wrk's.

    It raises our own limit to match.
    """
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return hard // 2


@contextlib.contextmanager
def _connect(server: Server, count: int) -> Iterator[list[socket.socket]]:
    with contextlib.ExitStack() as stack:
        clients = []
        for number in range(count):
            source = f"127.0.0.{2 + number // _PORTS_EACH}", 0
            client = socket.create_connection((HOST, server.port), 120, source)
            clients.append(stack.enter_context(client))
            if number % 100 == 99:  # Stays within the listening socket's backlog.
                _catch_up(server)
        yield clients


def _catch_up(server: Server) -> None:
    """The core answers this itself, after whatever reached it earlier."""
    if (status := server.status_of("GET", "/-/healthz")) != 200:
        raise BenchError(f"a health probe got {status}")


def _ask(client: socket.socket, times: int = 1, query: str = "") -> None:
    client.sendall(_REQUEST % (query.encode(), len(BODY), BODY) * times)


def _hear(client: socket.socket, times: int = 1) -> None:
    heard = b""
    while heard.count(BODY) < times:
        piece = client.recv(1 << 16)
        heard += piece
        if not piece or heard.count(b"HTTP/1.1 5"):
            raise BenchError(f"a request got {heard[-300:]!r}")


def _measure_connections(run: Run) -> None:
    def measure(count: int) -> _Cost:
        with _servers.start("hotdesk", Work("echo")) as server:
            before_bytes = _warm_bytes(server)
            with _connect(server, count) as clients:
                for client in clients:
                    _ask(client)
                    _hear(client)
                added_bytes = _bytes(server) - before_bytes
                return _Cost(_cpu_us_for_an_echo(server), added_bytes)

    _report_growth(run, "open connections", min(10_000, _connections_max()), measure)


# ---- Waiting requests ----


def _measure_waiting(run: Run) -> None:
    most = 100_000
    depth = next(each for each in (1, 2, 5, 10, 100, 1000) if most <= each * _connections_max())

    def measure(count: int) -> _Cost:
        with (
            tempfile.TemporaryDirectory() as folder,
            _servers.start("hotdesk", Work("gate")) as server,
        ):
            os.mkfifo(fifo := Path(folder, "gate"))
            before_bytes = _warm_bytes(server)
            with _connect(server, 1 + count // depth) as (blocker, *clients):
                _ask(blocker, query=f"?fifo={fifo}")
                with fifo.open("w"):  # The replica is blocked from when this opens until it closes.
                    before_s = _processes.cpu_s(server.process.pid)
                    for client in clients:
                        _ask(client, depth)
                    _catch_up(server)
                    added_bytes = _bytes(server) - before_bytes
                for client in reversed(clients):
                    _hear(client, depth)
                cpu_s = _processes.cpu_s(server.process.pid) - before_s
        return _Cost(cpu_s / count * 1e6, added_bytes)

    if depth > 1:
        print(
            f"\n`ulimit -Hn` is low, so each connection sends {depth} requests, and one is queued."
        )
    _report_growth(run, "waiting requests", most, measure)


ROUTES = Figure(contenders=["hotdesk"], measure=_measure_routes)
CONNECTIONS = Figure(contenders=["hotdesk"], measure=_measure_connections)
WAITING = Figure(contenders=["hotdesk"], measure=_measure_waiting)
