"""A replica: constructs the user's service, and runs its event loop as the core orders."""

import asyncio
import contextvars
import functools
import importlib
import json
import os
from typing import Any

from hotdesk.base import errors
from hotdesk.spec.adapter import Code, Lifecycle, Replica, Service
from hotdesk.worker import (
    _children,
    _control,
    _gpu,
    _heap,
    _native,
    _thread_counts,
    _thread_pools,
    consumers,
    event_loop,
)
from hotdesk.worker.batching import auto_batch
from hotdesk.worker.replica import (
    _health,
    _log_fields,
    _request_threads,
    _runtime_config,
    _serving,
    _stop_signals,
    metrics,
)
from hotdesk.worker.replica._drain import Drain
from hotdesk.worker.replica._loop_watch import LoopWatch
from hotdesk.worker.replica._replica_threads import ReplicaThreads
from hotdesk.worker.replica._seat import Seat
from hotdesk.worker.template import _preload_recorder


def run(code: Code, order: dict[str, Any], *, ring_fd: int) -> None:
    os.environ.update(order["device_env"])
    if order["wants_no_gpu"]:  # What the user's import chose still stands.
        os.environ.setdefault("CUDA_VISIBLE_DEVICES", "")
    if order["threads"]:
        _thread_pools.resize(order["threads"])
    _request_threads.follow()
    _thread_counts.convert_stop_iteration()
    _children.watch()
    _stop_signals.catch()
    if order["auto_batch"]:
        auto_batch.switch_on()

    def construct(replica: Replica) -> Lifecycle:
        _log_fields.register(replica)
        return _health.checked_first(code.construct(replica))

    def live(lifecycle: Lifecycle, order: dict[str, Any]) -> None:
        _Member(order, ring_fd).run(lifecycle)

    if order["consumers"] > 1:
        ReplicaThreads(order, construct, live).run()
    else:
        live(construct(Replica(**order["replica"])), order)


class _Member:
    """One event loop. A process has several only with `replicas_per_process`."""

    _seat: Seat
    _service: Service
    _consumer: _native.Consumer
    _checks: _health.Checks
    _leaving: Drain
    _loop_watch: LoopWatch

    def __init__(self, order: dict[str, Any], ring_fd: int) -> None:
        self._order, self._ring_fd = order, ring_fd
        self._loop = event_loop.get()
        self._is_first = consumers.index() == 0  # It has the main thread, and so the signals.
        self._has_started = False
        self._draining, self._stopping = asyncio.Event(), asyncio.Event()

    def run(self, lifecycle: Lifecycle) -> None:
        loop = self._loop
        asyncio.set_event_loop(loop)
        _thread_counts.watch_loop(loop)
        metrics.start(loop)
        life = loop.create_task(self._live(lifecycle))
        life.add_done_callback(lambda _: loop.stop())
        while not life.done():
            # asyncio lets these two out of any task. Whoever awaits that task gets them as well.
            try:
                loop.run_forever()
            except (SystemExit, KeyboardInterrupt):
                if not self._has_started:
                    raise
        life.result()
        metrics.flush()

    async def _live(self, lifecycle: Lifecycle) -> None:
        context = contextvars.copy_context()
        self._seat = Seat()
        try:
            async with lifecycle as service:
                self._serve(service, context)
                await self._draining.wait()
                await self._stopping.wait()
                await self._leaving.before_shutdown()
        except BaseException as error:
            if not self._draining.is_set():
                raise
            _control.send("failed", error=_control.describe_error(error))
        if self._is_first:
            _stop_signals.announce_end()
        await self._leaving.after_shutdown()

    def _serve(self, service: Service, context: contextvars.Context) -> None:
        loop, order = self._loop, self._order
        for task in asyncio.all_tasks():
            task.add_done_callback(_leave_if_it_exited)
        self._service, self._has_started = service, True
        self._checks = _health.Checks(
            service.check_health, order["health_check_period_s"], self._seat
        )
        self._consumer = consumer = _native.Consumer(
            loop=loop,
            wire_fd=_control.socket_fd(),
            ring_fd=self._ring_fd,
            place=order["replica"]["rank"],
            slots=order["slots"],
            scope=_serving.common_scope(service, order["replica"]["route_prefix"]),
            on_request=_serving.starter(service, context, self._seat),
            on_gone=functools.partial(_serving.on_gone, service),
            on_control=self._obey,
        )
        self._leaving = Drain(consumer)
        self._loop_watch = LoopWatch(consumer)
        consumer.claims_max = order["max_requests"]
        loop.call_soon = consumer.call_soon  # type: ignore[method-assign, assignment]
        loop.add_reader(_control.socket_fd(), consumer.read)
        if self._is_first:
            _heap.trim()
            _preload_recorder.note_ready()
        self._seat.wake(consumer)
        if self._is_first:
            _stop_signals.note_serving()

    def _obey(self, message: bytes) -> None:
        match json.loads(message):
            case {"op": "stopping"}:
                if self._is_first:  # Not from here, which may be in the middle of a `send`.
                    self._loop.call_soon(_stop_signals.announce_stop, context=contextvars.Context())
                self._stopping.set()
            case {"op": "drain", "is_parked": is_parked}:
                if is_parked:
                    _gpu.skip_housekeeping()
                self._checks.stop()
                self._seat.end_rest()
                self._draining.set()
            case {"op": "cut"}:
                self._leaving.cut()
            case {"op": "quiesce"}:
                contextvars.Context().run(self._seat.rest, self._leaving.before_rest)
            case {"op": "keep_serving"}:
                self._seat.lift_max_requests()
            case {"op": "resume"}:
                self._seat.wake(self._consumer)
            case {"op": "configure", "runtime_config": runtime_config}:
                _runtime_config.start(self._service.configure, runtime_config, self._seat)
            case {"op": "threads", "count": count}:
                _thread_pools.resize(count)
            case {"op": "deadlock"} as circle:
                importlib.import_module("hotdesk.worker.calls").break_deadlock(circle)
            case {"op": "watch_loop"}:
                self._loop_watch.renew()


def _leave_if_it_exited(task: "asyncio.Task[Any]") -> None:
    """A task that no request started, such as a watchdog, means its exit for the whole process."""
    error = None if task.cancelled() else task._exception
    if isinstance(error, SystemExit | KeyboardInterrupt):
        errors.warn(f"a task of the app ends the replica: {errors.explain(error)}")
        _control.send("replace_me", why=f"has a task that raised {type(error).__name__}")
