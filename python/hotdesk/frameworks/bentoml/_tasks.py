"""`@bentoml.task`: BentoML keeps the routes and the store, and a task waits in the service's queue.

The replica that is sent a task writes its request to a file, and calls its own deployment. So
tasks go to whichever replica is free, and count as demand. A file's name has the task's state and
the process that answers for it, and whoever renames it takes the task over:

- the callee runs it;
- a replica that is being stopped runs those of its own that still wait;
- a replica that starts queues those that waited in a dead one, and fails those that ran there.
"""

import asyncio
import contextlib
import contextvars
import glob
import os
import pickle
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

from starlette.requests import Request
from starlette.responses import JSONResponse

from hotdesk.frameworks.bentoml.common import _once, _private, _proxy, _tunnel
from hotdesk.spec.adapter import Message
from hotdesk.worker import calls

_SCOPE_KEYS = "type http_version method scheme path root_path query_string headers client server"
_TIMED_OUT = 504
_REFUSED_PAUSE_S = 0.5
_WAITING, _RUNNING = "waiting", "running"


class _Ticket(NamedTuple):
    stem: str  # The same for all of a service's tasks.
    task_id: str
    method: str
    state: str
    pid: str

    @property
    def path(self) -> str:
        return ",".join(self)

    def take(self, state: str) -> "_Ticket | None":
        """None if another replica was first."""
        ours = self._replace(state=state, pid=str(os.getpid()))
        try:
            os.rename(self.path, ours.path)
        except FileNotFoundError:
            return None
        return ours


class Tasks:
    """One replica's part in those of its service."""

    METHOD = "(task)"  # Of our calls. No route is likely to have this name.

    _methods: _private.Methods

    def __init__(self, app: str, service: Any) -> None:
        self._app, self._service = app, service
        self._deferred: dict[_Ticket, asyncio.Task[None]] = {}
        self._stem = ""

    def open_store(self) -> None:
        """BentoML's is one file for all of a user's servers, which each deletes as it starts."""
        self._stem = _once.path_for("tasks", self._app, self._service.name)
        path = os.environ.get("BENTOML_RESULT_STORE", ":memory:")
        path = f"{self._stem}.db" if path == ":memory:" else os.path.expanduser(path)
        _private.use_task_store(path)
        _once.run(lambda: _private.make_task_store(path), path)

    @asynccontextmanager
    async def running(self, methods: _private.Methods) -> AsyncIterator[None]:
        self._methods = methods
        if self._stem:
            await self._adopt_orphans()
        yield
        for ticket, deferred in list(self._deferred.items()):
            if ours := ticket.take(_RUNNING):
                deferred.cancel()
                await self._run(ours)
        await asyncio.gather(*self._deferred.values(), return_exceptions=True)

    async def _adopt_orphans(self) -> None:
        for path in glob.glob(f"{glob.escape(self._stem)},*"):
            ticket = _Ticket(*path.rsplit(",", 4))
            if os.path.exists(f"/proc/{ticket.pid}") or not (ours := ticket.take(ticket.state)):
                continue
            if ours.state == _WAITING and ours.method in self._service.apis:
                self._queue(ours)
            else:
                await self._fail(ours.task_id)
                os.unlink(ours.path)

    async def defer(self, task_id: str, method: str, request: Request) -> None:
        scope = {key: request.scope[key] for key in _SCOPE_KEYS.split() if key in request.scope}
        ticket = _Ticket(self._stem, task_id, method, _WAITING, str(os.getpid()))
        body = await request.body()
        with open(ticket.path, "wb") as file:
            pickle.dump((scope, body), file)
        self._queue(ticket)

    def _queue(self, ticket: _Ticket) -> None:
        # In no request's context, since it must outlast the one that brought it.
        deferred = contextvars.Context().run(asyncio.create_task, self._see_through(ticket))
        self._deferred[ticket] = deferred
        deferred.add_done_callback(lambda _: self._deferred.pop(ticket))

    async def _see_through(self, ticket: _Ticket) -> None:
        route = calls.Route(
            app=self._app,
            deployment=self._service.name,
            method=self.METHOD,
            path=_proxy.path_of(self._service, self._service.apis[ticket.method].route),
            is_stream=True,  # Its first item lifts the timeout.
        )
        while os.path.exists(ticket.path):
            try:
                with _proxy.cancelling(calls.start(route, (ticket,), {})) as call:
                    async for _ in call:
                        pass
            except (calls.Refused, calls.RemoteError) as error:
                if getattr(error, "status", None) != _TIMED_OUT:
                    await asyncio.sleep(_REFUSED_PAUSE_S)

    async def answer(self, ticket: _Ticket) -> AsyncIterator[None]:
        yield None
        if ours := ticket.take(_RUNNING):
            # It was accepted, so it outlasts this call, whose maker may die.
            await _tunnel.see_through(asyncio.create_task(self._run(ours)))

    async def _run(self, ticket: _Ticket) -> None:
        async def receive() -> Message:
            return {"type": "http.request", "body": body}

        try:
            with open(ticket.path, "rb") as file:
                scope, body = pickle.load(file)
            await self._methods.run_task(ticket.task_id, ticket.method, Request(scope, receive))
        except BaseException:
            await self._fail(ticket.task_id)
            raise
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(ticket.path)

    async def _fail(self, task_id: str) -> None:
        await self._methods.fail_task(
            task_id, JSONResponse({"error": "The task was interrupted"}, 500)
        )
