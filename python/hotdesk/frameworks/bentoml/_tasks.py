"""`@bentoml.task`: BentoML keeps the routes and the store, and a task waits in the service's queue.

The replica that is sent a task writes its request to a file, and calls its own deployment. So
tasks go to whichever replica is free, and count as demand. Whoever unlinks the file runs the task:
the callee, or else the first replica, if that is stopped while its call still waits.
"""

import asyncio
import contextlib
import contextvars
import os
import pickle
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse

from hotdesk.frameworks.bentoml import _once, _private, _proxy
from hotdesk.worker import calls
from hotdesk.worker.adapter import Message

_SCOPE_KEYS = "type http_version method scheme path root_path query_string headers client server"
_TIMED_OUT = 504
_REFUSED_PAUSE_S = 0.5


class Tasks:
    METHOD = "(task)"  # Of our calls. No route is likely to have this name.

    _methods: _private.Methods

    def __init__(self, app: str, service: Any) -> None:
        self._app, self._service = app, service
        self._deferred: dict[str, asyncio.Task[None]] = {}

    def open_store(self) -> None:
        """BentoML's is one file for all of a user's servers, which each deletes as it starts."""
        path = os.environ.get("BENTOML_RESULT_STORE", ":memory:")
        if path == ":memory:":
            path = _once.path_for("results", self._app, self._service.name)
        path = os.path.expanduser(path)
        _private.use_task_store(path)
        _once.run(lambda: _private.make_task_store(path), path)

    @asynccontextmanager
    async def running(self, methods: _private.Methods) -> AsyncIterator[None]:
        self._methods = methods
        yield
        for task_id, deferred in list(self._deferred.items()):
            if claimed := _claim(task_id):
                deferred.cancel()
                await methods.run_task(task_id, *claimed)
        await asyncio.gather(*self._deferred.values(), return_exceptions=True)

    async def defer(self, task_id: str, name: str, request: Request) -> None:
        scope = {key: request.scope[key] for key in _SCOPE_KEYS.split() if key in request.scope}
        with open(_once.path_for(task_id), "wb") as file:
            pickle.dump((name, scope, await request.body()), file)
        # In no request's context, since it must outlast this one.
        deferred = contextvars.Context().run(asyncio.create_task, self._see_through(task_id, name))
        self._deferred[task_id] = deferred
        deferred.add_done_callback(lambda _: self._deferred.pop(task_id))

    async def _see_through(self, task_id: str, name: str) -> None:
        route = calls.Route(
            app=self._app,
            deployment=self._service.name,
            method=self.METHOD,
            path=_proxy.path_of(self._service, self._service.apis[name].route),
            is_stream=True,  # Its first item lifts the timeout.
        )
        while True:
            try:
                with _proxy.cancelling(calls.start(route, (task_id,), {})) as call:
                    async for _ in call:
                        pass
                return
            except (calls.Refused, calls.RemoteError) as error:
                if not os.path.exists(_once.path_for(task_id)):
                    return await self._fail(task_id, f"The task was interrupted. {error}")
                if getattr(error, "status", None) != _TIMED_OUT:
                    await asyncio.sleep(_REFUSED_PAUSE_S)

    async def answer(self, task_id: str) -> AsyncIterator[None]:
        yield None
        if claimed := _claim(task_id):
            try:
                await self._methods.run_task(task_id, *claimed)
            except asyncio.CancelledError:
                await self._fail(task_id, "The task was interrupted.")
                raise

    async def _fail(self, task_id: str, why: str) -> None:
        await self._methods.fail_task(task_id, JSONResponse({"error": why}, 500))


def _claim(task_id: str) -> tuple[str, Request] | None:
    """The task's method and its request, unless another replica has taken it."""
    path = _once.path_for(task_id)
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        os.unlink(path)
        name, scope, body = pickle.load(file)

        async def receive() -> Message:
            return {"type": "http.request", "body": body}

        return name, Request(scope, receive)
    return None
