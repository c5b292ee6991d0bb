"""Slow readers and writers of large bodies, which together are far more than the server's memory.

They come one by one, move a little at a steady pace until all have come and some time has passed,
and then hurry to the end. Meanwhile a neighbouring app is asked for small replies."""

import contextlib
import http.client
import json
import random
import select
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import cgroups
from harness import begin_reply, head, read_reply

from soak.apps.answers import content, digest
from soak.clients import PATIENCE_S, Failure, Request, Wrong
from soak.ledger import Ledger
from soak.machine import install_apps

_MEMORY_MIB = 320
_BODY_BYTES = 24 << 20
_STEP_BYTES, _STEP_S = 3200, 0.1  # The pace of 16 kHz audio.
_HURRIED_BYTES = 1 << 18
_REFUSAL_S_MAX = 30
_KINDS = "plain", "plain", "stream", "upload", "chunked upload"


@dataclass(frozen=True, kw_only=True)
class Plan:
    seed: int
    clients: int
    slow_s: float


def run(project, plan):
    """Returns the ledger, which has the problems."""
    install_apps(project)
    apps = [
        {"name": name, "route_prefix": f"/{name}", "target": "front:app"}
        for name in ("bulk", "neighbour")
    ]
    project.write("hotdesk.yaml", json.dumps({"apps": apps}))
    env = {"TMPDIR": str(project.scratch)}
    with contextlib.ExitStack() as stack:
        try:
            group = stack.enter_context(cgroups.limited_to(_MEMORY_MIB))
        except OSError as error:
            print(
                f"There is no memory cgroup to be had ({error}); it takes root. The slow clients "
                "run under --memory alone, where nothing is killed for passing the limit."
            )
            group, server = (
                None,
                project.serve("hotdesk.yaml", f"--memory={_MEMORY_MIB}MiB", env=env),
            )
        else:
            server = project.serve("hotdesk.yaml", env=env, preexec_fn=group.join)
        stack.callback(server.process.wait)
        stack.callback(server.process.kill)

        ledger = _Crowd(server, plan).run()
        if group and (kills := group.count_kills()):
            ledger.problems.insert(0, f"the kernel killed {kills} processes for memory")
        if not ledger.problems and (status := server.stop()):
            ledger.complain(f"the server stopped with the status {status}")
    return ledger


class _Crowd:
    def __init__(self, server, plan):
        self._server, self._plan, self._ledger = server, plan, Ledger()
        self._hurry, self._over = threading.Event(), threading.Event()
        self._counting = threading.Lock()

    def run(self):
        chance = random.Random(self._plan.seed)
        kinds = [_KINDS[index % len(_KINDS)] for index in range(self._plan.clients)]
        chance.shuffle(kinds)
        with ThreadPoolExecutor(len(kinds) + 1) as pool:
            try:
                neighbour, visits = pool.submit(self._ask_neighbour), []
                for kind in kinds:
                    visits.append(pool.submit(self._visit, kind, may_be_refused=True))
                    time.sleep(chance.uniform(0, 0.1))
                time.sleep(self._plan.slow_s)
                self._hurry.set()
                for visit in visits:
                    visit.result()
                for kind in dict.fromkeys(kinds):  # All the room has come back.
                    self._visit(kind, may_be_refused=False)
            finally:
                self._hurry.set()
                self._over.set()
            neighbour.result()
        return self._ledger

    def _invent(self, app, kind, size):
        pieces = 64 if kind == "stream" else 1
        with self._counting:
            return Request(app, kind, self._ledger.take_number(), size // pieces, pieces)

    def _count(self, outcome):
        with self._counting:
            self._ledger.outcomes[outcome] += 1

    def _ask_neighbour(self):
        while not self._over.wait(0.05):
            request, began_s = self._invent("neighbour", "plain", 100), time.monotonic()
            try:
                reply = self._server.get(str(request))
                if (reply.status, reply.body) != (200, content(request.number, request.size)):
                    raise Failure(reply.status, reply.body)
            except (Failure, OSError, http.client.HTTPException) as error:
                self._ledger.complain(f"{request} failed beside the slow clients: {error!r}")
                return
            self._ledger.note_state(request.app, reply.headers["x-state"], began_s)
            self._count("neighbour")

    def _visit(self, kind, *, may_be_refused):
        request, began_s = self._invent("bulk", kind.split()[-1], _BODY_BYTES), time.monotonic()
        try:
            with self._server.connect() as connection:
                connection.settimeout(self._plan.slow_s + PATIENCE_S)
                if request.kind == "upload":
                    self._write(connection, request, is_chunked=kind != "upload")
                else:
                    self._read(connection, request)
            self._count(f"slow {kind}")
        except Failure as failure:
            waited_s = time.monotonic() - began_s
            if may_be_refused and failure.kind == 503 and waited_s < _REFUSAL_S_MAX:
                self._count("refused")
            else:
                self._ledger.complain(f"{request} failed after {waited_s:.0f} s: {failure}")
        except (Wrong, OSError, http.client.HTTPException) as error:
            self._ledger.complain(f"{request}, a steady client, was not served: {error!r}")

    def _pace(self):
        """Waits for the client's next step, and returns its size."""
        return _HURRIED_BYTES if self._hurry.wait(_STEP_S) else _STEP_BYTES

    def _read(self, connection, request):
        connection.sendall(head(str(request)))
        with begin_reply(connection) as reply:
            if reply.status != 200:
                raise Failure(reply.status, reply.read())
            expected, offset = content(request.number, request.size) * request.pieces, 0
            while piece := reply.read(self._pace()):
                if not expected.startswith(piece, offset):
                    raise Wrong(f"the bytes from {offset} on are {piece[:60]}")
                offset += len(piece)
        if offset != len(expected):
            raise Wrong(f"the reply ends after {offset} bytes")

    def _write(self, connection, request, *, is_chunked):
        body, offset = content(request.number, request.size), 0
        length = "Transfer-Encoding: chunked" if is_chunked else f"Content-Length: {len(body)}"
        connection.sendall(head(str(request), length, method="POST"))
        poller = select.poll()
        poller.register(connection, select.POLLIN)
        with contextlib.suppress(ConnectionError):  # A refusal may be there to read all the same.
            while not poller.poll(0):
                piece = body[offset : offset + self._pace()]
                connection.sendall(b"%x\r\n%b\r\n" % (len(piece), piece) if is_chunked else piece)
                offset += len(piece)
                if not piece:
                    break
        reply = read_reply(connection)
        if reply.status != 200:
            raise Failure(reply.status, reply.body)
        if reply.body != digest(body):
            raise Wrong(f"the app got {reply.body[:60]}")
