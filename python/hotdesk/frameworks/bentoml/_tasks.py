"""`@bentoml.task`: BentoML keeps its routes and result store, and tasks wait in hotdesk's queue.

The replica that receives a task writes the request to a file, and calls its own deployment. So a
task runs on any free replica, and counts as demand. The file's name holds the task's state and the
pid of its owner. A replica takes a task over by renaming the file, in three cases:

- the replica that gets the call runs the task;
- a stopping replica runs its own tasks that are still waiting;
- a starting replica requeues a dead replica's waiting tasks, and fails its running ones.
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

from hotdesk.frameworks.bentoml.common import _once, _private, _proxy, _tunnel
from hotdesk.spec.adapter import Message
from hotdesk.worker import calls

_SCOPE_KEYS = "type http_version method scheme path root_path query_string headers client server"
_TIMED_OUT = 504
_REFUSED_PAUSE_S = 0.5
_WAITING, _RUNNING = "waiting", "running"


class _TaskFile(NamedTuple):
    prefix: str  # The start of the path, which all of a service's tasks share.
    task_id: str
    method: str
    state: str
    pid: str

    @property
    def path(self) -> str:
        return ",".join(self)

    def take(self, state: str) -> "_TaskFile | None":
        """Takes the task over by renaming its file. Returns None if another replica did first."""
        taken = self._replace(state=state, pid=str(os.getpid()))
        try:
            os.rename(self.path, taken.path)
        except FileNotFoundError:
            return None
        return taken


def has_tasks(service: Any) -> bool:
    return any(getattr(api, "is_task", False) for api in service.apis.values())


class Tasks:
    """Queues and runs a service's tasks in one replica."""

    METHOD = "(task)"  # The method name of a task's call. No route is likely to have it.

    _methods: _private.Methods

    def __init__(self, app: str, service: Any) -> None:
        self._app, self._service = app, service
        self._deferred: dict[_TaskFile, asyncio.Task[None]] = {}
        self._prefix = ""
        if has_tasks(service):
            # BentoML's default store is shared by all of a user's servers, and each start wipes it.
            self._prefix = _once.path_for("tasks", app, service.name)
            path = os.environ.get("BENTOML_RESULT_STORE", ":memory:")
            path = f"{self._prefix}.db" if path == ":memory:" else os.path.expanduser(path)
            _private.open_task_store(path)

    @asynccontextmanager
    async def running(self, methods: _private.Methods) -> AsyncIterator[None]:
        self._methods = methods
        if self._prefix:
            await self._adopt_orphans()
        yield
        for file, deferred in list(self._deferred.items()):
            if taken := file.take(_RUNNING):
                deferred.cancel()
                await self._run(taken)
        await asyncio.gather(*self._deferred.values(), return_exceptions=True)

    async def _adopt_orphans(self) -> None:
        for path in glob.glob(f"{glob.escape(self._prefix)},*"):
            file = _TaskFile(*path.rsplit(",", 4))
            if os.path.exists(f"/proc/{file.pid}") or not (taken := file.take(file.state)):
                continue
            if taken.state == _WAITING and taken.method in self._service.apis:
                self._queue(taken)
            else:
                await self._methods.fail_task(taken.task_id)
                os.unlink(taken.path)

    async def defer(self, task_id: str, method: str, request: Request) -> None:
        scope = {key: request.scope[key] for key in _SCOPE_KEYS.split() if key in request.scope}
        file = _TaskFile(self._prefix, task_id, method, _WAITING, str(os.getpid()))
        body = await request.body()
        with open(file.path, "wb") as stream:
            pickle.dump((scope, body), stream)
        self._queue(file)

    def _queue(self, file: _TaskFile) -> None:
        # Use an empty context, so that the call outlives the request that submitted the task.
        deferred = contextvars.Context().run(asyncio.create_task, self._call_until_taken(file))
        self._deferred[file] = deferred
        deferred.add_done_callback(lambda _: self._deferred.pop(file))

    async def _call_until_taken(self, file: _TaskFile) -> None:
        route = calls.Route(
            app=self._app,
            deployment=self._service.name,
            method=self.METHOD,
            path=_proxy.path_of(self._service, self._service.apis[file.method].route),
            is_stream=True,  # So that the request timeout stops at `answer`'s first yield.
        )
        while os.path.exists(file.path):
            try:
                with _proxy.calling(route, file) as call:
                    async for _ in call:
                        pass
            except (calls.Refused, calls.RemoteError) as error:
                if getattr(error, "status", None) != _TIMED_OUT:
                    await asyncio.sleep(_REFUSED_PAUSE_S)

    async def answer(self, file: _TaskFile) -> AsyncIterator[None]:
        yield None
        if taken := file.take(_RUNNING):
            # An accepted task must finish even if the calling replica dies.
            await _tunnel.wait_uncancelled(asyncio.create_task(self._run(taken)))

    async def _run(self, file: _TaskFile) -> None:
        async def receive() -> Message:
            return {"type": "http.request", "body": body}

        try:
            with open(file.path, "rb") as stream:
                scope, body = pickle.load(stream)
            await self._methods.run_task(file.task_id, file.method, Request(scope, receive))
        except BaseException:
            await self._methods.fail_task(file.task_id)
            raise
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(file.path)
