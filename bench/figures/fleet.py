"""Four nodes behind HAProxy: how long requests wait, and which fail as nodes restart or die."""

import contextlib
import itertools
import signal
import tempfile
import threading
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from bench import _fleet, _report, _waits
from bench._fleet import NODES, REPLICAS_EACH
from bench._run import Figure, Run
from bench._servers import Server, Work, wait_for

_REPLICAS = NODES * REPLICAS_EACH
_CLIENTS = 2 * _REPLICAS  # So that the proxy always has a queue.
_REQUESTS_BETWEEN = 150  # Enough for HAProxy to be using every node again.


def _measure_waits(run: Run) -> None:
    count = 400 if run.quick else 4000
    with _fleet.start(Work("uneven")) as fleet:
        ways = {"hotdesk": [fleet.proxy], "random": fleet.nodes}
        waits = {
            name: _waits.measure(servers, replicas=_REPLICAS, seed=0, count=count)
            for name, servers in ways.items()
        }
    title = f"p99 wait at {_waits.LOAD:.0%} load on {NODES} nodes of {REPLICAS_EACH} replicas: ms"
    _report.table(title, {name: [wait["ms"]] for name, wait in waits.items()})
    ratios = {name: [wait["ratio"]] for name, wait in waits.items()}
    _report.table("The same, over an ideal single queue's", ratios, digits=2)
    _report.target("hotdesk / ideal", waits["hotdesk"]["ratio"], at_most=1.25)


class _Outcome(NamedTuple):
    name: str
    method: str
    status: int
    stops: int  # How many times a node had been stopped when it ended.


@contextlib.contextmanager
def _load(proxy: Server, stopped: list[Server]) -> Iterator[list[_Outcome]]:
    """Clients that send GETs and POSTs in turn. The list grows as they do."""
    outcomes: list[_Outcome] = []
    numbers, done = itertools.count(), threading.Event()

    def send() -> None:
        while not done.is_set():
            number = next(numbers)
            method = "POST" if number % 2 else "GET"
            status = proxy.status_of(method, f"/?name={number}")
            outcomes.append(_Outcome(str(number), method, status, len(stopped)))

    with ThreadPoolExecutor(_CLIENTS) as pool:
        clients = [pool.submit(send) for _ in range(_CLIENTS)]
        try:
            yield outcomes
        finally:
            done.set()
    for client in clients:
        client.result()


def _stop_nodes(how: signal.Signals, times: int) -> tuple[list[_Outcome], set[str]]:
    """Stops and replaces each node in turn. Returns the outcomes, and the names that started."""

    def let_requests_pass() -> None:
        enough = len(outcomes) + _REQUESTS_BETWEEN
        wait_for("requests", lambda: len(outcomes) >= enough)

    stopped: list[Server] = []
    with tempfile.NamedTemporaryFile() as journal:
        work = Work("journal", env={"JOURNAL": journal.name})
        with _fleet.start(work) as fleet, _load(fleet.proxy, stopped) as outcomes:
            for turn in range(times):
                let_requests_pass()
                stopped.append(fleet.nodes[turn % NODES])
                stopped[-1].process.send_signal(how)
                fleet.replace(turn % NODES)
            let_requests_pass()
        return outcomes, set(Path(journal.name).read_text().split())


def _measure_restart(run: Run) -> None:
    outcomes, _ = _stop_nodes(signal.SIGTERM, NODES if run.quick else 3 * NODES)
    print(f"\nEvery node restarted in turn, under {len(outcomes):,} requests")
    _report.target("failed requests", sum(each.status != 200 for each in outcomes), at_most=0)


def _measure_kill(run: Run) -> None:
    kills = NODES if run.quick else 5 * NODES
    outcomes, started = _stop_nodes(signal.SIGKILL, kills)
    failed = [each for each in outcomes if each.status != 200]
    posts = [each.name for each in failed if each.method == "POST"]
    print(f"\nA node killed {kills} times, under {len(outcomes):,} requests")
    print(f"  {len(posts)} POSTs failed, of which {len(started.intersection(posts))} had started")
    _report.target("failed GETs", len(failed) - len(posts), at_most=0)
    most = max(Counter(each.stops for each in failed).values(), default=0)
    _report.target("most requests lost in one kill", most, at_most=REPLICAS_EACH)
    # A kill can come between HAProxy's sending a request and the first line of its handler. That
    # is rare on a quiet machine, and no proxy can tell it from a kill just after that line.
    _report.target("POSTs that failed unstarted", len(set(posts) - started), at_most=0)


WAITS = Figure(contenders=["hotdesk"], measure=_measure_waits, prepare=_fleet.prepare)
RESTART = Figure(contenders=["hotdesk"], measure=_measure_restart, prepare=_fleet.prepare)
KILL = Figure(contenders=["hotdesk"], measure=_measure_kill, prepare=_fleet.prepare)
