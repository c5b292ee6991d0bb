"""A replica: constructs the user's service, and runs each request that it claims as a task."""

import asyncio
import contextvars
import functools
import importlib
import json
import os
import signal
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from types import ModuleType
from typing import Any

from hotdesk.worker import (
    _configuring,
    _control,
    _heap,
    _learning,
    _native,
    _pools,
    _request_threads,
    _threads,
    auto_batch,
    errors,
    event_loop,
    members,
    metrics,
    output,
    requests,
)
from hotdesk.worker._crew import Crew
from hotdesk.worker._loop_watch import LoopWatch
from hotdesk.worker._seat import Seat
from hotdesk.worker.adapter import Code, Lifecycle, Replica, Scope, Service

# An app that listens for a disconnect gets this long to act on it before it is cancelled.
_LISTENER_GRACE_S = 1.0
_WEBSOCKET_GRACE_S = 5.0  # It may have messages yet to receive.
_DRAIN_POLL_S = 0.01
_CALLS_ADDRESS = "", 0  # See src/server/ports/calls.h.


def run(code: Code, order: dict[str, Any], *, ring_fd: int) -> None:
    os.environ.update(order["device_env"])
    if order["wants_no_gpu"]:  # What the user's import chose still stands.
        os.environ.setdefault("CUDA_VISIBLE_DEVICES", "")
    if order["threads"]:
        _pools.resize(order["threads"])
    _request_threads.follow()
    if order["auto_batch"]:
        auto_batch.switch_on()
    live = functools.partial(_run_loop, ring_fd=ring_fd)

    def construct(replica: Replica) -> Lifecycle:
        output.name_replica(replica)
        return _found_healthy(code.construct(replica))

    if order["members"] > 1:
        Crew(order, construct, live).run()
    else:
        live(construct(Replica(**order["replica"])), order)


@asynccontextmanager
async def _found_healthy(lifecycle: Lifecycle) -> AsyncIterator[Service]:
    async with lifecycle as service:
        if service.check_health:
            await service.check_health()
        yield service


def _run_loop(lifecycle: Lifecycle, order: dict[str, Any], *, ring_fd: int) -> None:
    loop = event_loop.get()
    asyncio.set_event_loop(loop)
    _threads.watch_loop(loop)
    metrics.start(loop)
    loop.run_until_complete(_live(lifecycle, order, ring_fd))
    metrics.flush()


async def _live(lifecycle: Lifecycle, order: dict[str, Any], ring_fd: int) -> None:
    loop = asyncio.get_running_loop()
    context = contextvars.copy_context()
    draining = asyncio.Event()
    seat = Seat()

    def on_control(message: bytes) -> None:
        match json.loads(message):
            case {"op": "drain"}:
                seat.end_rest()
                draining.set()
            case {"op": "rest"}:
                seat.rest()
            case {"op": "resume"}:
                seat.wake(puller)
            case {"op": "configure", "live": live}:
                _configuring.start(service.configure, live, seat)
            case {"op": "threads", "count": count}:
                _pools.resize(count)
            case {"op": "circle"} as circle:
                importlib.import_module("hotdesk.worker.calls").break_circle(circle)
            case {"op": "watch_loop"}:
                loop_watch.renew()

    async with lifecycle as service:
        if service.check_health:
            period_s = order["health_check_period_s"]
            health = loop.create_task(_watch_health(service.check_health, period_s, seat))

        puller = _native.Puller(
            loop=loop,
            wire_fd=_control.wire(),
            ring_fd=ring_fd,
            place=order["replica"]["rank"],
            slots=order["slots"],
            scope=_common_scope(service, order["replica"]["route_prefix"]),
            on_request=_starter(service, loop, context, seat),
            on_gone=_cancel,
            on_control=on_control,
        )
        loop_watch = LoopWatch(puller)
        puller.claims_max = order["max_requests"]
        loop.call_soon = puller.call_soon  # type: ignore[method-assign, assignment]
        loop.add_reader(_control.wire(), puller.read)
        if members.index() == 0:
            _leave_gently_on_sigterm(loop)
            _heap.trim()
            _learning.note_ready()
        seat.wake(puller)

        await draining.wait()
        while puller.running:
            await asyncio.sleep(_DRAIN_POLL_S)
        if service.check_health:
            health.cancel()


def _leave_gently_on_sigterm(loop: asyncio.AbstractEventLoop) -> None:
    """A service manager may signal every process, and ours have requests to finish."""
    signal.signal(signal.SIGTERM, lambda *_: loop.call_soon_threadsafe(_control.tell, "leaving"))
    # Processes that the user's code forks, such as a pool's, must still die of it.
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))


def _common_scope(service: Service, route_prefix: str) -> dict[str, Any]:
    scope: dict[str, Any] = {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.4"},
        "scheme": "http",
        "root_path": route_prefix,
    }
    # With every key in place, a request's copy never has to grow.
    own_keys = "http_version method path raw_path query_string headers client server"
    scope.update(dict.fromkeys(own_keys.split()))
    if service.state is not None:
        scope["state"] = service.state
    return scope


def _starter(
    service: Service, loop: asyncio.AbstractEventLoop, context: contextvars.Context, seat: Seat
) -> Callable[[_native.Exchange, Scope], None]:
    app, set_current = service.app, requests.current.set

    async def serve(exchange: _native.Exchange, scope: Scope) -> None:
        set_current(exchange)
        try:
            if scope["method"] == "CALL" and scope["server"] == _CALLS_ADDRESS:
                await _answering().answer(service.answer, exchange)
            elif scope["method"] == "WEBSOCKET":
                await _websocket().serve(service, exchange, scope)
            else:
                await app(scope, exchange.receive, exchange.send)
            if not exchange.is_answered:
                await _clean_up(exchange, errors.UserError("the app ended before its response did"))
        except SystemExit:
            raise
        except BaseException as error:
            await _clean_up(exchange, error)
        seat.after_request()
        exchange.end()

    def start(exchange: _native.Exchange, scope: Scope) -> None:
        # This often runs in the task of the previous request, whose context must not leak.
        exchange.task = context.run(asyncio.Task, serve(exchange, scope), loop=loop)

    return start


@functools.cache
def _answering() -> ModuleType:
    """Most replicas never take a call, and need not spend their start on this import."""
    return importlib.import_module("hotdesk.worker._answering")


@functools.cache
def _websocket() -> ModuleType:
    return importlib.import_module("hotdesk.worker._websocket")


async def _clean_up(exchange: _native.Exchange, error: BaseException) -> None:
    if not (exchange.is_gone and _is_from_leaving(error)):
        errors.report(exchange.request_id, error)
    exchange.fail()
    await _threads.wait_for(exchange)


def _is_from_leaving(error: BaseException) -> bool:
    if members := getattr(error, "exceptions", None):
        return all(map(_is_from_leaving, members))
    ours = (
        asyncio.CancelledError,
        requests.CancellationError,
        _native.Disconnected,
        errors.UserError,
    )
    return isinstance(error, ours) or type(error).__name__ == "ClientDisconnect"


def _cancel(exchange: _native.Exchange) -> None:
    """Never at once: a task that is cancelled before its first step would not free its slot."""
    for listener in requests.cancellation_listeners:
        listener(exchange)
    grace_s = _LISTENER_GRACE_S if exchange.is_listening else 0
    if exchange.on_message:
        exchange.on_message(b"")
        grace_s = _WEBSOCKET_GRACE_S
    if task := exchange.task:
        task.get_loop().call_later(grace_s, task.cancel)


async def _watch_health(check: Callable[[], Awaitable[None]], period_s: float, seat: Seat) -> None:
    """The core times each check, since one that blocks would stop a timer here too."""
    while True:
        await asyncio.sleep(period_s)
        async with seat.awake:
            _control.tell("checking")
            try:
                await check()
            except Exception as error:
                _control.tell("checked", error=_control.describe(error))
            else:
                _control.tell("checked")
