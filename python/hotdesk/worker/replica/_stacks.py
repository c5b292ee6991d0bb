"""Tells from the stack of a task or a thread whether it is worth waiting for."""

import asyncio
import collections
import enum
import inspect
import os
import queue
import threading
import traceback
from types import FrameType
from typing import Any

from hotdesk.base import origins
from hotdesk.worker.replica import _bytecode

SLEEP_MAX_S = 60  # Code in a longer sleep counts as blocked.

# The frames between a thread's start and its target function.
_PLUMBING = "/concurrent/futures/thread.py", "/anyio/_backends/_asyncio.py"
_STARTERS = "_bootstrap", "_bootstrap_inner", "run"
_WAITS = threading.__file__, asyncio.locks.__file__
_QUEUES = queue.Queue, queue.SimpleQueue, asyncio.Queue
_TAKES = "get", "get_nowait", "popleft", "pop"
_GIVES = "put", "put_nowait", "append"


class Outlook(enum.Enum):
    """What a task or a thread will do if it is left to run."""

    BACKLOG = enum.auto()  # Reads a queue, and has an item in hand or more to come.
    POLLS = enum.auto()  # Polls an empty queue, and may or may not have an item in hand.
    BLOCKED = enum.auto()  # Waits on an empty queue, an event or a long sleep.
    ENDLESS = enum.auto()  # Runs a loop that it will not leave by itself.
    FINITE = enum.auto()  # Ends by itself.


class Stack:
    def __init__(self, frames: list[FrameType]) -> None:
        """`frames` begins with the outermost."""
        self._frames = frames
        self._users = [each for each in frames if origins.is_users(each.f_code.co_filename)]
        # Loops deep in a library do not count: they do one finite thing, such as read a reply.
        self._own = self._users or frames[:1]
        self.is_users = bool(self._users)  # Some frame is the user's code.
        self.is_empty = not frames  # The thread is between two calls, or in one that is not Python.

    @classmethod
    def of_task(cls, task: "asyncio.Task[Any]") -> "Stack":
        frames = []
        step: Any = task.get_coro()
        while frame := getattr(step, "cr_frame", None):
            frames.append(frame)
            step = step.cr_await
        return cls(frames)

    @classmethod
    def of_thread(cls, frames: list[FrameType]) -> "Stack":
        first = next((i for i, each in enumerate(frames) if not _is_plumbing(each)), len(frames))
        return cls(frames[first:])

    def is_looping(self) -> bool:
        return any(_bytecode.Frame(each).is_looping() for each in self._own)

    def has_way_out(self) -> bool:
        return all(_bytecode.Frame(each).has_way_out() for each in self._own)

    def reads_queue(self) -> bool:
        return any(_queue_reads(_bytecode.Frame(each)) for each in self._users)

    def describe(self) -> str:
        if not self._own:
            return ""
        code = self._own[0].f_code
        return f" in {code.co_name} ({os.path.basename(code.co_filename)}:{code.co_firstlineno})"

    def outlook(self) -> Outlook:
        if not self._own:
            return Outlook.FINITE
        frames = [_bytecode.Frame(each) for each in self._own]
        reads = [(frame, use, found) for frame in frames for use, found in _queue_reads(frame)]
        if self._users and any(_has_items(found) for _, _, found in reads):
            return Outlook.BACKLOG
        innermost = frames[-1]
        is_at_read = any(frame is innermost and frame.is_at(use) for frame, use, _ in reads)
        if self._is_blocked(innermost, is_at_read):
            return Outlook.BLOCKED
        repeated = [(f, use) for f, use, _ in reads if self._users and f.will_reach(use)]
        if any(frame.has_come_through(use) for frame, use in repeated):
            return Outlook.BACKLOG
        if repeated and not _calls_here(innermost, "sleep"):
            return Outlook.POLLS
        # A generator is never endless, since its caller may stop iterating.
        is_endless = any(
            frame.is_endless() and not raw.f_code.co_flags & inspect.CO_GENERATOR
            for frame, raw in zip(frames, self._own, strict=True)
        )
        return Outlook.ENDLESS if is_endless else Outlook.FINITE

    def _is_blocked(self, innermost: _bytecode.Frame, is_at_read: bool) -> bool:
        # Includes the innermost own frame, since a task's target may be the waiting function.
        callees = self._frames[self._frames.index(self._own[-1]) :][:2]
        if is_at_read and (not callees[1:] or callees[1].f_code.co_name in ("get", "wait_for")):
            return True
        if _calls_here(innermost, "_forever", "Future", "create_future"):
            return True
        for use in _calls_here(innermost, "sleep"):
            if isinstance(delay_s := innermost.constant_after(use), int | float):
                return delay_s > SLEEP_MAX_S
        for callee in callees:
            if callee.f_code is asyncio.sleep.__code__:
                return bool(callee.f_locals["delay"] > SLEEP_MAX_S)
            if callee.f_code.co_name == "wait" and callee.f_code.co_filename in _WAITS:
                if getattr(callee.f_locals["self"], "_flag", False):  # The event is set.
                    return False
                timeout_s = callee.f_locals.get("timeout")
                return timeout_s is None or timeout_s > SLEEP_MAX_S
        return False


def frames_from(innermost: FrameType) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_stack(innermost)][::-1]


def _is_plumbing(frame: FrameType) -> bool:
    code = frame.f_code
    if code.co_filename == threading.__file__:
        return code.co_name in _STARTERS and code is not threading.Timer.run.__code__
    return code.co_filename.startswith(origins.OURS) or code.co_filename.endswith(_PLUMBING)


def _calls_here(frame: _bytecode.Frame, *endings: str) -> list[_bytecode.Use]:
    return [use for use in frame.uses if frame.is_at(use) and use.names[-1].endswith(endings)]


def _queue_reads(frame: _bytecode.Frame) -> list[tuple[_bytecode.Use, Any]]:
    """Finds reads of work queues. Skips resource pools, where the code puts with no task_done."""
    dotted = {use.names for use in frame.uses}
    reads = []
    for use in frame.uses:
        owner = use.names[:-1]
        if not owner or use.names[-1] not in _TAKES:
            continue
        is_filled = not dotted.isdisjoint((*owner, name) for name in _GIVES)
        kind = type(found := frame.value_of(owner))
        is_queue = issubclass(kind, _QUEUES) or kind.__module__ == "multiprocessing.queues"
        if (is_queue or kind is collections.deque or kind is list) and (
            not is_filled or (*owner, "task_done") in dotted
        ):
            reads.append((use, found))
    return reads


def _has_items(found: Any) -> bool:
    try:
        return bool(found) if isinstance(found, collections.deque | list) else not found.empty()
    except (OSError, ValueError):  # It has been closed.
        return False
