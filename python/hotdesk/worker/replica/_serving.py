"""Runs each claimed request as a task, and ends it whatever it raises or its client does."""

import asyncio
import contextvars
import functools
import importlib
import os
from collections.abc import Callable
from typing import Any

from hotdesk.base import errors
from hotdesk.spec.adapter import Scope, Service
from hotdesk.worker import _gpu_errors, _handoffs, _native, _thread_counts, requests
from hotdesk.worker.replica._seat import Seat

# An app that listens for a disconnect gets this long to act on it before it is cancelled.
_LISTENER_GRACE_S = 1.0
_WEBSOCKET_GRACE_S = 5.0  # A WebSocket's app may have messages yet to receive.
_CANCELLATION_ERRORS = (
    asyncio.CancelledError,
    requests.CancellationError,
    _native.Disconnected,
    errors.UserError,
)

# Most replicas take no call and no WebSocket, and need not spend their start on those imports.
_import = functools.cache(importlib.import_module)


def common_scope(service: Service, route_prefix: str) -> dict[str, Any]:
    # Under ASGI 2.4, `send` must raise once the client has left, so claim 2.3 if it will not.
    spec_version = "2.3" if service.runs_on_after_disconnect else "2.4"
    scope: dict[str, Any] = {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": spec_version},
        "scheme": "http",
        "root_path": route_prefix,
    }
    # Add every key now, so that each request's copy of the scope never has to grow.
    own_keys = "http_version method path raw_path query_string headers client server"
    scope.update(dict.fromkeys(own_keys.split()))
    if service.state is not None:
        scope["state"] = service.state
    return scope


def request_starter(
    service: Service, context: contextvars.Context, seat: Seat
) -> Callable[[_native.Request, Scope], None]:
    app, set_current, loop = service.app, requests.current.set, asyncio.get_running_loop()
    pid = os.getpid()

    async def serve(request: _native.Request, scope: Scope) -> None:
        request.begin()
        set_current(request)
        try:
            if not request.kind:
                await app(scope, request.receive, request.send)
            elif request.kind == _native.WIRE_KIND_CALL:
                await _import("hotdesk.worker.calls._callee").answer(service.answer, request)
            elif request.kind == _native.WIRE_KIND_WEBSOCKET:
                await _import("hotdesk.worker.replica._websocket").serve(service, request, scope)
            if not request.is_answered:
                await _fail(request, errors.UserError("the app ended before its response did"))
        except BaseException as error:
            if os.getpid() != pid:  # The app forked, and its child must not serve.
                os._exit(isinstance(error, Exception) or bool(getattr(error, "code", 1)))
            await _fail(request, error)
        finally:
            try:
                seat.after_request()
            finally:
                request.end()

    def start(request: _native.Request, scope: Scope) -> None:
        # `start` often runs in the task of the previous request, whose context must not leak.
        request.task = context.run(asyncio.Task, serve(request, scope), loop=loop)

    return start


def propagate_to_threads() -> None:
    """Gives threads and pools the current request. `asyncio.to_thread` and anyio need no help."""
    _handoffs.wrap_threads(_for_this_request, when=requests.served)
    _handoffs.wrap_pools(_for_this_request)


def _for_this_request(function: Callable[..., Any]) -> Callable[..., Any]:
    request = requests.served()

    def call(*args: Any, **kwargs: Any) -> Any:
        requests.thread.request = request
        try:
            return function(*args, **kwargs)
        finally:
            requests.thread.request = None

    return call


def on_cancel(service: Service, request: _native.Request, is_disconnect: bool) -> None:
    """Handles an abandoned request. If it runs on, this is called again at its timeout."""
    if request.on_message:
        request.on_message(b"")
    if request.is_cancelled or (is_disconnect and service.runs_on_after_disconnect):
        return
    grace_s = _LISTENER_GRACE_S if request.is_listening else 0
    cancel(request, _WEBSOCKET_GRACE_S if request.on_message else grace_s)


def cancel(request: _native.Request, grace_s: float = 0) -> None:
    """Cancels a request's task from a timer: one cancelled before it starts would keep its slot."""
    request.is_cancelled = True
    for listener in requests.cancellation_listeners:
        listener(request)
    if task := request.task:
        task.get_loop().call_later(grace_s, task.cancel)


async def _fail(request: _native.Request, error: BaseException) -> None:
    if not ((request.is_abandoned or request.is_cancelled) and _is_from_cancellation(error)):
        errors.report(request.request_id, error)
    request.fail()
    await _thread_counts.wait_for(request)


def _is_from_cancellation(error: BaseException) -> bool:
    if members := _gpu_errors.members_of(error):
        return all(map(_is_from_cancellation, members))
    return isinstance(error, _CANCELLATION_ERRORS) or type(error).__name__ == "ClientDisconnect"
