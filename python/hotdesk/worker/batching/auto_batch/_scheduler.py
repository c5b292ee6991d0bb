"""Lets several requests into a handler, each on its own thread, but runs only one at a time.

A thread runs while it holds the run lock. It releases the lock only at a model call that may be
merged, and a batch needs the lock too. So the rest of a handler, such as its use of a tokenizer,
never runs concurrently.

`Scheduler`'s methods run on the event loop, and a `Turn`'s on that turn's thread.
"""

import asyncio
import contextvars
import os
import queue
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from hotdesk import spec
from hotdesk.base import errors
from hotdesk.worker import _native, requests
from hotdesk.worker.batching import batcher
from hotdesk.worker.batching.auto_batch import _seeds, _state

_T = TypeVar("_T")

_STALL_S = 2.0  # A holder of the run lock that waits this long for a thread may be deadlocked.
_STALL_CPU_S = 0.001


class _Thread(threading.local):
    turn: "Turn[Any] | None" = None  # The running handler call. None inside a model.
    on_model: Callable[[], None] | None = None  # Called at a model call made outside any turn.


this_thread = _Thread()
_schedulers: dict[asyncio.AbstractEventLoop, "Scheduler"] = {}


async def perform(turn: "Turn[_T]") -> _T:
    loop = asyncio.get_running_loop()
    turn.scheduler = _schedulers.get(loop) or _schedulers.setdefault(loop, Scheduler(loop))
    task = loop.create_task(turn.scheduler.run_turn(turn))
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        if not turn.has_started:  # Cancel only a queued handler: a thread cannot be stopped.
            task.cancel()
        task.add_done_callback(lambda _: task.cancelled() or task.exception())
        raise


@dataclass
class _Interruption:
    wait: Callable[[], Awaitable[Any]] | None  # None waits for the interrupted turns to finish.
    outcome: queue.SimpleQueue[tuple[Any, BaseException | None]]


class Turn(Generic[_T]):
    """One call of a handler, on its own thread. It is "interrupted" while it waits for a batch.

    `launch` starts the thread, for a framework that already runs handlers concurrently. Such a
    handler expects concurrency, so its state is not watched. Its lane is never paused, since
    other routes share it.
    """

    scheduler: "Scheduler"

    def __init__(
        self,
        function: Callable[[], _T],
        owner: object,
        launch: Callable[[Callable[[], _T]], Awaitable[_T]] | None = None,
    ) -> None:
        self.launch = launch
        self.request = requests.current.get()
        self.events: asyncio.Queue[_Interruption | None] = asyncio.Queue()  # None: it has ended.
        self.thread: threading.Thread | None = None
        self.has_started = False
        self.has_called_model = False
        self.must_finish = False  # The turn may not be interrupted again.
        self._function = function
        self._owner = owner

    def run(self) -> _T:
        self.thread, this_thread.turn = threading.current_thread(), self
        _seeds.begin_request()
        try:
            self._state = _state.Snapshot(self._owner)
            return batcher.contained(self._function)
        finally:
            this_thread.turn = None
            del self._function

    def find_blocker(self) -> str | None:
        """Returns why this turn cannot be interrupted, if there is a reason.

        If it has overwritten state that interrupted turns rely on, they finish first.
        """
        scheduler = self.scheduler
        if scheduler.off_because:
            return scheduler.off_because
        if lock := self._state.find_held_lock():
            return f"the handler holds the lock {lock} across the model call"
        if self.launch or not (changes := self._state.find_changes()):
            return None

        # Tolerate the first change of a name: it may be a model that is loaded on first use.
        self.must_finish, self._state = True, _state.Snapshot(self._owner)
        names = {change.name for change in changes}
        if overwrites := [
            change for change in changes if change.overwrites and scheduler.interrupted
        ]:
            names = {overwrites[0].name}
        elif names.isdisjoint(scheduler.changed):
            scheduler.changed |= names
            return None
        else:
            names &= scheduler.changed
        scheduler.off_because = (
            f"the handler changes {min(names)} before it calls the model, and another request "
            "would overwrite that. Keep it in a local variable, or change it after the call"
        )
        if overwrites:
            with _state.undone(changes):
                self._wait_on_loop(None)
        return scheduler.off_because

    def has_other_requests(self) -> bool:
        consumer = batcher.consumer_of(self.scheduler.loop)
        return self.scheduler.turn_count > 1 or batcher.count_unclaimed(consumer, self.request) > 0

    def interrupt(self, wait: Callable[[], Awaitable[Any]]) -> Any:
        """Releases the run lock until `wait`, which is called on the event loop, has a result."""
        try:
            return self._wait_on_loop(wait)
        finally:
            self._state = _state.Snapshot(self._owner)

    def _wait_on_loop(self, wait: Callable[[], Awaitable[Any]] | None) -> Any:
        interruption = _Interruption(wait, queue.SimpleQueue())
        with _seeds.preserved():
            self.scheduler.loop.call_soon_threadsafe(self.events.put_nowait, interruption)
            result, error = interruption.outcome.get()
        if error:
            raise error
        return result


@dataclass(eq=False)
class _Waiter:
    """A turn or a batch that waits for the run lock, or holds it."""

    turn: Turn[Any] | None  # None for a batch.
    is_new: bool  # A new turn waits for the interrupted ones, once auto-batching is off.
    granted: asyncio.Future[None]


class Scheduler:
    """Hands out the run lock. Each event loop has one scheduler."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.off_because: str | None = None  # Once set, no turn is interrupted again.
        self.turn_count = 0  # Handler calls that are queued, running or waiting for a batch.
        self.interrupted = 0  # Turns that are waiting at a model call.
        self.changed: set[str] = set()  # The names of the state that some turn has changed.
        self.on_free: set[Callable[[], None]] = set()  # Called whenever the lock changes hands.
        self._turn_limit = asyncio.Semaphore(spec.TURNS_MAX)
        self._holder: _Waiter | None = None
        self._waiters: deque[_Waiter] = deque()
        self._stall_timer: asyncio.TimerHandle | None = None
        self._paused_for: _native.Request | None = None
        self._lane_request: _native.Request | None = None
        # A stack, so that threads are reused. Each thread that runs a model gets an OpenMP
        # team and a cuBLAS workspace of its own, which cost memory.
        self._idle_threads: list[ThreadPoolExecutor] = []
        self._batch_thread = ThreadPoolExecutor(1, thread_name_prefix="batch")

    def count_incoming(self) -> int:
        """Counts the requests that hold the run lock or wait for it, and so may join a batch."""
        return sum(bool(waiter and waiter.turn) for waiter in (self._holder, *self._waiters))

    # ---- Turns and batches ----

    async def run_turn(self, turn: Turn[_T]) -> _T:
        self.turn_count += 1
        try:
            async with self._turn_limit:
                if not turn.launch:
                    self._lane_request = turn.request
                await self._acquire(turn, is_new=True)
                turn.has_started = True
                try:
                    running = self._launch(turn)
                    running.add_done_callback(lambda _: turn.events.put_nowait(None))
                    while interruption := await turn.events.get():
                        await self._suspend(turn, interruption)
                    return running.result()
                finally:
                    self._release(turn)
        finally:
            self.turn_count -= 1

    def _launch(self, turn: Turn[_T]) -> asyncio.Future[_T]:
        if turn.launch:
            return asyncio.ensure_future(turn.launch(turn.run))
        idle = self._idle_threads
        thread = idle.pop() if idle else ThreadPoolExecutor(1, thread_name_prefix="handler")
        running = self.loop.run_in_executor(thread, contextvars.copy_context().run, turn.run)
        running.add_done_callback(lambda _: idle.append(thread))
        return running

    async def _suspend(self, turn: Turn[Any], interruption: _Interruption) -> None:
        outcome: tuple[Any, BaseException | None] = None, None
        if interruption.wait is None:
            await self._acquire(turn, is_new=True, releases_first=True)
        else:
            self.interrupted += 1
            self._release(turn)
            try:
                outcome = await interruption.wait(), None
            except (Exception, asyncio.CancelledError) as error:
                outcome = None, error
            await self._acquire(turn, is_new=False)
            self.interrupted -= 1
        interruption.outcome.put(outcome)

    async def run_batch(self, function: Callable[[], _T]) -> _T:
        await self._acquire(None, is_new=False)
        try:
            return await self.loop.run_in_executor(self._batch_thread, batcher.contained, function)
        finally:
            self._release(None)

    # ---- The run lock ----

    async def _acquire(
        self, turn: Turn[Any] | None, *, is_new: bool, releases_first: bool = False
    ) -> None:
        waiter = _Waiter(turn, is_new, self.loop.create_future())
        if releases_first:
            self._waiters.appendleft(waiter)
            self._release(turn)
        else:
            self._waiters.append(waiter)
        self._grant_next()
        try:
            await waiter.granted
        except asyncio.CancelledError:
            if waiter in self._waiters:
                self._waiters.remove(waiter)
            elif self._holder is waiter:
                self._release(turn)
            raise

    def _release(self, turn: Turn[Any] | None) -> None:
        if self._holder and self._holder.turn is turn:  # `_break_stall` may have freed the lock.
            self._holder = None
            self._grant_next()

    def _grant_next(self) -> None:
        if not self._holder:
            self._holder = next(filter(self._may_run, self._waiters), None)
            if self._holder:
                self._waiters.remove(self._holder)
                self._holder.granted.set_result(None)
            self._update_lane()
            for callback in self.on_free:
                callback()
        if self._holder and self._waiters and not self._stall_timer:
            self._check_for_stall(None, 0)

    def _may_run(self, waiter: _Waiter) -> bool:
        must_wait = waiter.is_new and self.off_because and self.interrupted
        return not must_wait and not waiter.granted.cancelled()

    def _update_lane(self) -> None:
        """Pauses the lane while the lock is held, so a request is claimed only if it can start."""
        wanted = self._lane_request if self._holder else None
        consumer = batcher.consumer_of(self.loop)
        if consumer and wanted is not self._paused_for:
            paused, self._paused_for = self._paused_for, wanted
            if wanted:
                consumer.pause_lane_of(wanted)
            if paused:
                consumer.resume_lane_of(paused)

    # ---- Stalls ----

    def _check_for_stall(self, suspect: _Waiter | None, suspect_cpu_s: float) -> None:
        """Takes the lock from a holder that may be waiting for an interrupted request."""
        self._stall_timer = None
        holder = self._holder
        if not holder or not (self._waiters or self.interrupted):
            return
        thread = holder.turn.thread if holder.turn else None
        # Handler threads outlive their calls, so this thread's CPU clock still exists.
        cpu_s = time.clock_gettime(time.pthread_getcpuclockid(thread.ident or 0)) if thread else 0
        is_stuck = holder is suspect and cpu_s - suspect_cpu_s < _STALL_CPU_S
        is_needed = self.interrupted or any(c.turn and c.turn.launch for c in self._waiters)
        if thread and is_stuck and is_needed and _may_wait_for_thread(thread):
            self._break_stall()
        if not self._stall_timer:
            self._stall_timer = self.loop.call_later(_STALL_S, self._check_for_stall, holder, cpu_s)

    def _break_stall(self) -> None:
        if self.interrupted and not self.off_because:
            self.off_because = (
                f"the handler waited {_STALL_S:.0f} s for another thread, perhaps for a lock that "
                "is held across the model call"
            )
            errors.warn(f"--auto-batch is off, because {self.off_because}")
        self._holder = None
        self._grant_next()


def _may_wait_for_thread(thread: threading.Thread) -> bool:
    """Returns false if the kernel shows another kind of wait, such as a sleep or a socket."""
    try:
        with open(f"/proc/{os.getpid()}/task/{thread.native_id}/wchan") as file:
            where = file.read()
    except OSError:
        return True
    return "futex" in where or where in ("", "0")
