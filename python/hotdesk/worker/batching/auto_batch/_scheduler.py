"""Several requests are in the handler, each on a thread, but only the one with the baton runs.

A request gives the baton up only at a model call that may be merged, and a batch needs the baton
too. So whatever else a handler does, with its tokenizer for one, it does with no one beside it.

A stage works on the event loop, and a turn's methods on the turn's own thread.
"""

import asyncio
import contextlib
import contextvars
import os
import queue
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from hotdesk import spec
from hotdesk.base import errors
from hotdesk.worker import _native, requests
from hotdesk.worker.batching import batcher
from hotdesk.worker.batching.auto_batch import _seeds, _state

_T = TypeVar("_T")

_JAM_S = 2.0  # A thread that waits this long for another, with the baton, may be waiting for ever.
_JAM_CPU_S = 0.001


class _Thread(threading.local):
    turn: "Turn[Any] | None" = None  # None within a model, too.
    on_model: Callable[[], None] | None = None  # For code that takes no turns.


this_thread = _Thread()
_stages: dict[asyncio.AbstractEventLoop, "Stage"] = {}


def of_running_loop() -> "Stage":
    loop = asyncio.get_running_loop()
    return _stages.get(loop) or _stages.setdefault(loop, Stage(loop))


@dataclass
class _Interruption:
    wait: Callable[[], Awaitable[Any]] | None  # None: until no other request is in the handler.
    outcome: queue.SimpleQueue[tuple[Any, BaseException | None]]


class Turn(Generic[_T]):
    """One call of a handler.

    `launch` is for a framework that runs such calls side by side anyway, on threads of its own.
    Their state is then their own affair, and their lane has other requests, which must get in.
    """

    stage: "Stage"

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
        self.has_met_model = False
        self.must_finish = False  # Without a further interruption.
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

    def find_obstacle(self) -> str | None:
        """Why others must not run now. Any whom this turn has already disturbed finish first."""
        stage = self.stage
        if stage.off_because:
            return stage.off_because
        if lock := self._state.find_held_lock():
            return f"the handler holds the lock {lock} across the model call"
        if self.launch or not (changes := self._state.find_changes()):
            return None

        # Once may be a model that is loaded on first use.
        self.must_finish, self._state = True, _state.Snapshot(self._owner)
        names = {change.name for change in changes}
        if overwrites := [change for change in changes if change.overwrites and stage.interrupted]:
            names = {overwrites[0].name}
        elif not (names := stage.note_changes(names)):
            return None
        stage.off_because = (
            f"the handler changes {min(names)} before it calls the model, and another request "
            "would overwrite that. Keep it in a local variable, or change it after the call"
        )
        if overwrites:
            with _state.undone(changes):
                self._ask(None)
        return stage.off_because

    def has_company(self) -> bool:
        return self.stage.present > 1 or self.stage.count_unclaimed(self.request) > 0

    def interrupt(self, wait: Callable[[], Awaitable[Any]]) -> Any:
        """Lets others run until `wait`, which is called on the loop, has a result."""
        try:
            return self._ask(wait)
        finally:
            self._state = _state.Snapshot(self._owner)

    def _ask(self, wait: Callable[[], Awaitable[Any]] | None) -> Any:
        interruption = _Interruption(wait, queue.SimpleQueue())
        with _seeds.kept():
            self.stage.loop.call_soon_threadsafe(self.events.put_nowait, interruption)
            result, error = interruption.outcome.get()
        if error:
            raise error
        return result


@dataclass(eq=False)
class _Claim:
    """On the baton."""

    turn: Turn[Any] | None  # None for a batch.
    is_newcomer: bool
    granted: asyncio.Future[None]


class Stage:
    """One for each replica."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.off_because: str | None = None  # Once set, no turn is interrupted again.
        self.present = 0
        self.interrupted = 0
        self.on_free: set[Callable[[], None]] = set()
        self._admissions = asyncio.Semaphore(spec.TURNS_MAX)
        self._holder: _Claim | None = None
        self._claims: deque[_Claim] = deque()
        self._jam_timer: asyncio.TimerHandle | None = None
        self._changed: set[str] = set()
        self._closed_like: _native.Request | None = None
        self._lane_like: _native.Request | None = None
        # The last to be free is the next to be used. Each thread that runs a model gets an OpenMP
        # team and a cuBLAS workspace of its own, so few should.
        self._idle_threads: list[ThreadPoolExecutor] = []
        self._batch_thread = ThreadPoolExecutor(1, thread_name_prefix="batch")

    def note_changes(self, names: set[str]) -> set[str]:
        """Returns those of them that had changed before."""
        again = names & self._changed
        self._changed |= names
        return again

    def count_unclaimed(self, request: _native.Request | None) -> int:
        consumer = batcher.consumer_of(self.loop)
        return consumer.count_waiting_in_lane_of(request) if consumer and request else 0

    def count_incoming(self) -> int:
        """Requests that have the baton or wait for it, and so may yet join a batch."""
        return sum(bool(claim and claim.turn) for claim in (self._holder, *self._claims))

    # ---- Turns and batches ----

    async def perform(self, turn: Turn[_T]) -> _T:
        turn.stage = self
        task = asyncio.ensure_future(self._conduct(turn))
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            if not turn.has_started:  # A thread cannot be stopped, and must be seen to its end.
                task.cancel()
            task.add_done_callback(lambda _: task.cancelled() or task.exception())
            raise

    async def _conduct(self, turn: Turn[_T]) -> _T:
        self.present += 1
        try:
            async with self._admissions:
                if not turn.launch:
                    self._lane_like = turn.request
                await self._take(turn, is_newcomer=True)
                turn.has_started = True
                try:
                    running = self._launch(turn)
                    running.add_done_callback(lambda _: turn.events.put_nowait(None))
                    while interruption := await turn.events.get():
                        await self._sit_out(turn, interruption)
                    return running.result()
                finally:
                    self._give_up(turn)
        finally:
            self.present -= 1

    def _launch(self, turn: Turn[_T]) -> asyncio.Future[_T]:
        if turn.launch:
            return asyncio.ensure_future(turn.launch(turn.run))
        idle = self._idle_threads
        thread = idle.pop() if idle else ThreadPoolExecutor(1, thread_name_prefix="handler")
        running = self.loop.run_in_executor(thread, contextvars.copy_context().run, turn.run)
        running.add_done_callback(lambda _: idle.append(thread))
        return running

    async def _sit_out(self, turn: Turn[Any], interruption: _Interruption) -> None:
        outcome: tuple[Any, BaseException | None] = None, None
        if interruption.wait is None:
            await self._take(turn, is_newcomer=True, gives_up_first=True)
        else:
            self.interrupted += 1
            self._give_up(turn)
            try:
                outcome = await interruption.wait(), None
            except (Exception, asyncio.CancelledError) as error:
                outcome = None, error
            await self._take(turn, is_newcomer=False)
            self.interrupted -= 1
        interruption.outcome.put(outcome)

    async def run_batch(self, function: Callable[[], _T]) -> _T:
        async with self._baton_for_batch():
            return await self.loop.run_in_executor(self._batch_thread, batcher.contained, function)

    @contextlib.asynccontextmanager
    async def _baton_for_batch(self) -> AsyncIterator[None]:
        await self._take(None, is_newcomer=False)
        try:
            yield
        finally:
            self._give_up(None)

    # ---- The baton ----

    async def _take(
        self, turn: Turn[Any] | None, *, is_newcomer: bool, gives_up_first: bool = False
    ) -> None:
        claim = _Claim(turn, is_newcomer, self.loop.create_future())
        if gives_up_first:
            self._claims.appendleft(claim)
            self._give_up(turn)
        else:
            self._claims.append(claim)
        self._pass_on()
        try:
            await claim.granted
        except asyncio.CancelledError:
            if claim in self._claims:
                self._claims.remove(claim)
            elif self._holder is claim:
                self._give_up(turn)
            raise

    def _give_up(self, turn: Turn[Any] | None) -> None:
        if self._holder and self._holder.turn is turn:  # Or else it was taken away in a jam.
            self._holder = None
            self._pass_on()

    def _pass_on(self) -> None:
        if not self._holder:
            self._holder = next(filter(self._may_go, self._claims), None)
            if self._holder:
                self._claims.remove(self._holder)
                self._holder.granted.set_result(None)
            self._show_lane()
            for callback in self.on_free:
                callback()
        if self._holder and self._claims and not self._jam_timer:
            self._watch_for_jam(None, 0)

    def _may_go(self, claim: _Claim) -> bool:
        must_wait = claim.is_newcomer and self.off_because and self.interrupted
        return not must_wait and not claim.granted.cancelled()

    def _show_lane(self) -> None:
        """A request is claimed only when it can start, which is when the baton is free."""
        wanted = self._lane_like if self._holder else None
        consumer = batcher.consumer_of(self.loop)
        if consumer and wanted is not self._closed_like:
            closed, self._closed_like = self._closed_like, wanted
            if wanted:
                consumer.pause_lane_of(wanted)
            if closed:
                consumer.resume_lane_of(closed)

    # ---- Jams ----

    def _watch_for_jam(self, suspect: _Claim | None, its_cpu_s: float) -> None:
        """The holder may be waiting for something that an interrupted request has."""
        self._jam_timer = None
        holder = self._holder
        if not holder or not (self._claims or self.interrupted):
            return
        thread = holder.turn.thread if holder.turn else None
        cpu_s = _read_cpu_s(thread) if thread else 0
        is_stuck = holder is suspect and cpu_s - its_cpu_s < _JAM_CPU_S
        is_needed = self.interrupted or any(c.turn and c.turn.launch for c in self._claims)
        if thread and is_stuck and is_needed and _may_wait_for_thread(thread):
            self._break_jam()
        if not self._jam_timer:
            self._jam_timer = self.loop.call_later(_JAM_S, self._watch_for_jam, holder, cpu_s)

    def _break_jam(self) -> None:
        if self.interrupted and not self.off_because:
            self.off_because = (
                f"the handler waited {_JAM_S:.0f} s for another thread, perhaps for a lock that is "
                "held across the model call"
            )
            errors.warn(f"--auto-batch is off, because {self.off_because}")
        self._holder = None
        self._pass_on()


def _read_cpu_s(thread: threading.Thread) -> float:
    """The stage's threads outlive their turns, and so have clocks."""
    return time.clock_gettime(time.pthread_getcpuclockid(thread.ident or 0))


def _may_wait_for_thread(thread: threading.Thread) -> bool:
    """As opposed to a sleep or a socket, where the kernel will say."""
    try:
        with open(f"/proc/{os.getpid()}/task/{thread.native_id}/wchan") as file:
            where = file.read()
    except OSError:
        return True
    return "futex" in where or where in ("", "0")
