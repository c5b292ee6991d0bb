"""Finds the work that a replica has outside its requests. docs/lifecycle.md has the rules.

Nothing is recorded as tasks and threads start. They are inspected only when the replica drains or
is to be parked.
"""

import asyncio
import contextvars
import gc
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any

from hotdesk.base import origins
from hotdesk.worker import _children, requests
from hotdesk.worker._native import Request
from hotdesk.worker.replica import _stacks
from hotdesk.worker.replica._stacks import Outlook, Stack

GRACE_S = 5.0  # How long to wait for a task or a thread whose stack does not show that it will end.

_CPU_WINDOW_S = 0.05
_CPU_SHARE_MIN = 0.05

_loop_threads: set[int] = set()  # The id of each consumer's thread.


def request_of(task: "asyncio.Task[Any]") -> Request | None:
    """Returns the request that the task runs or was created by. `get_context` needs Python 3.12."""
    for each in getattr(task, "_context", None), *gc.get_referents(task):
        if isinstance(each, contextvars.Context):
            return each.get(requests.current)
    return None


class Background:
    """Describes unfinished work. Create it on the loop's thread, as start-up ends."""

    def __init__(self) -> None:
        _loop_threads.add(threading.get_ident())
        self._from_start_up = weakref.WeakSet[Any]([*asyncio.all_tasks(), *threading.enumerate()])
        self._queue_jobs = weakref.WeakSet[Any]()
        self._grace_started: weakref.WeakKeyDictionary[Any, float] = weakref.WeakKeyDictionary()
        self._cpu: dict[int, tuple[float, float]] = {}  # By thread id: a time and its CPU time.

    def reset(self) -> None:
        self._grace_started.clear()
        self._queue_jobs.clear()
        self._cpu.clear()

    def adopt_queue_jobs(self) -> bool:
        """Counts the jobs that a queue's reader has started as accepted work. Returns whether any.

        Such a task or thread belongs to no request. Later jobs do not count, or a timer that starts
        one after another would keep the replica for ever."""
        stacks: dict[Any, Stack] = {task: Stack.of_task(task) for task in asyncio.all_tasks()}
        stacks.update((thread, Stack.of_thread(frames)) for thread, frames in _threads())
        if any(stack.reads_queue() for stack in stacks.values()):
            self._queue_jobs.update(
                worker
                for worker, stack in stacks.items()
                if stack.is_users and worker not in self._from_start_up
            )
        return bool(self._queue_jobs)

    def accepted_work(self) -> Iterator[str]:
        """Yields the work that requests left behind. It must end before the shutdown code runs."""
        for task in asyncio.all_tasks():
            stack, request = Stack.of_task(task), request_of(task)
            is_job = request.task is not task if request else task in self._queue_jobs
            if (is_job or stack.is_users) and self._is_unfinished(task, stack, is_job):
                yield f"a task{stack.describe()}"
        for thread, frames in _threads():
            stack = Stack.of_thread(frames)
            if count := _count_pool_items(thread, frames):
                yield f"{count} call{'s' * (count > 1)} in a pool"
            elif (stack.is_empty or stack.outlook() is Outlook.BLOCKED) and _is_runnable(thread):
                yield f"a thread{stack.describe()}"  # Runnable, but yet to run.
            else:
                is_job = (stack.is_users and thread in self._queue_jobs) or (
                    _is_for_request(frames) and (stack.is_users or _is_one_call(thread, frames))
                )
                if (is_job or stack.is_users) and self._is_unfinished(thread, stack, is_job):
                    yield f"a thread{stack.describe()}"

    def other_work(self, *, is_parking: bool = False) -> Iterator[str]:
        """Yields the work that the shutdown code may end, and that is waited for after it."""
        for thread, frames in _threads():
            stack = Stack.of_thread(frames)
            outlook = stack.outlook()
            # An idle worker of a thread pool, or the manager of a process pool.
            is_pool_internal = _is_pool_loop(frames[-1]) or hasattr(thread, "pending_work_items")
            if outlook is Outlook.BLOCKED or is_pool_internal:
                continue
            # Parking loses nothing, so a loop with no end need not keep the GPU.
            may_delay = not is_parking or outlook is Outlook.FINITE
            if (not is_parking and self._is_worth_joining(thread, frames, stack)) or (
                self._is_computing(thread) and (may_delay or self._has_grace_left(thread))
            ):
                yield f"a thread{stack.describe()}"
        if not is_parking:
            yield from _children.unjoined()

    def idle_work(self) -> Iterator[str]:
        """Yields the user's tasks and threads that requests started, for a drain to abandon."""
        for task in asyncio.all_tasks():
            if request_of(task) and (stack := Stack.of_task(task)).is_users:
                yield f"a task{stack.describe()}"
        for _, frames in _threads():
            if _is_for_request(frames) and (stack := Stack.of_thread(frames)).is_users:
                yield f"a thread{stack.describe()}"

    def _is_unfinished(self, worker: object, stack: Stack, is_job: bool) -> bool:
        """Whether to wait for a task or thread. `is_job`: a request or queue reader started it."""
        match stack.outlook():
            case Outlook.BACKLOG:
                self._grace_started.pop(worker, None)
                return True
            case Outlook.POLLS:
                return self._has_grace_left(worker)
            case Outlook.FINITE if is_job:
                # Limit the wait for a library's task: it may read a connection that never closes.
                is_thread = isinstance(worker, threading.Thread)
                return is_thread or stack.is_users or self._has_grace_left(worker)
        return False

    def _is_worth_joining(
        self, thread: threading.Thread, frames: list[FrameType], stack: Stack
    ) -> bool:
        """Whether Python would join the thread at exit, and the thread may end."""
        # Skip timers, though Python joins them: one that starts its successor never ends.
        if (thread.daemon or isinstance(thread, threading.Timer)) and not _is_in_pool(frames):
            return False
        # Do not count a library's loop as finite: it may run until Python exits.
        is_service = not stack.is_users and stack.is_looping() and not _is_in_pool(frames)
        if stack.outlook() is Outlook.FINITE and not is_service:
            return True
        return stack.has_way_out() and self._has_grace_left(thread)

    def _has_grace_left(self, worker: object) -> bool:
        now = time.monotonic()
        return now < self._grace_started.setdefault(worker, now) + GRACE_S

    def _is_computing(self, thread: threading.Thread) -> bool:
        """Whether the thread uses the CPU. True until it has been measured for a whole window."""
        number, now = thread.native_id or 0, time.monotonic()
        try:
            used_s = time.clock_gettime(~number << 3 | 6)  # Linux's clock for that thread.
        except OSError:  # The thread has just ended.
            return False
        began, before_s = self._cpu.setdefault(number, (now, used_s))
        if now - began < _CPU_WINDOW_S:
            return True
        if _is_runnable(thread) or used_s - before_s >= _CPU_SHARE_MIN * (now - began):
            self._cpu[number] = now, used_s
            return True
        return False


def _threads() -> Iterator[tuple[threading.Thread, list[FrameType]]]:
    innermost = sys._current_frames()
    for thread in threading.enumerate():
        is_ours = thread.ident in _loop_threads or thread.name.startswith("hotdesk-")
        if thread.ident in innermost and not is_ours:
            yield thread, _stacks.frames_from(innermost[thread.ident])


def _is_runnable(thread: threading.Thread) -> bool:
    try:
        with open(f"/proc/self/task/{thread.native_id}/stat", "rb") as file:
            return file.read().rpartition(b")")[2].startswith(b" R")
    except OSError:  # The thread has just ended.
        return False


def _is_for_request(frames: list[FrameType]) -> bool:
    """Whether a thread works for a request: a frame of hotdesk's has it in a local `request`."""
    for frame in reversed(frames):
        if _is_pool_loop(frame):  # Which request started a pool's thread does not matter.
            break
        if frame.f_code.co_filename.startswith(origins.OURS) and isinstance(
            frame.f_locals.get("request"), Request
        ):
            return True
    return False


def _is_one_call(thread: threading.Thread, frames: list[FrameType]) -> bool:
    """Whether the thread is a pool's or a timer. Other library threads may run for ever."""
    return _is_in_pool(frames) or isinstance(thread, threading.Timer)


def _is_in_pool(frames: list[FrameType]) -> bool:
    return any(map(_is_pool_loop, frames))


def _is_pool_loop(frame: FrameType) -> bool:
    code = frame.f_code
    return code.co_name == "_worker" and code.co_filename.endswith("/concurrent/futures/thread.py")


def _count_pool_items(thread: threading.Thread, frames: list[FrameType]) -> int:
    """Counts a pool's pending calls, which no stack of this process shows."""
    if _is_pool_loop(frames[-1]):  # The worker is between two items.
        return int(frames[-1].f_locals["work_queue"].qsize())
    if getattr(getattr(thread, "_target", None), "__qualname__", "") == "Pool._handle_results":
        return len(getattr(thread, "_args", [()])[-1])  # multiprocessing's.
    return len(getattr(thread, "pending_work_items", ()))  # ProcessPoolExecutor's, and loky's.
