"""Tells from the stack of a task or a thread whether waiting for it can do any good."""

import asyncio
import enum
import inspect
import os
import queue
import threading
from types import FrameType
from typing import Any

from hotdesk.worker import _bytecode, _origins

SLEEP_MAX_S = 60  # What has a longer sleep before it is only waiting.

# What stands between a thread's start and the function that it was given.
_PLUMBING = "/concurrent/futures/thread.py", "/anyio/_backends/_asyncio.py"
_STARTERS = "_bootstrap", "_bootstrap_inner", "run"
_WAITS = threading.__file__, asyncio.locks.__file__
_QUEUES = queue.Queue, queue.SimpleQueue, asyncio.Queue


class Outlook(enum.Enum):
    BACKLOG = enum.auto()  # It reads a queue, and has an item in hand or more to come.
    POLLS = enum.auto()  # It polls an empty queue, and may or may not have an item in hand.
    BLOCKED = enum.auto()  # On an empty queue, an event or a long sleep.
    ENDLESS = enum.auto()  # It is in a loop that it will not leave by itself.
    FINITE = enum.auto()


class Stack:
    def __init__(self, frames: list[FrameType]) -> None:
        """The outermost first."""
        self._frames = frames
        self._users = [each for each in frames if _origins.is_users(each.f_code.co_filename)]
        # Loops deep in a library are only how it does one thing, such as reading a reply.
        self._own = self._users or frames[:1]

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

    @property
    def is_users(self) -> bool:
        return bool(self._users)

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
        if self._is_blocked(frames[-1]) or any(frames[-1] is f and f.is_at(u) for f, u, _ in reads):
            return Outlook.BLOCKED
        for frame, use, _ in reads if self._users else ():
            if frame.will_reach(use):
                names = {each.names[-1] for each in frame.uses}
                is_polling = not names.isdisjoint(("get_nowait", "empty", "qsize"))
                return Outlook.POLLS if is_polling or self._expects_empty() else Outlook.BACKLOG
        # A generator's loop ends when its reader likes.
        is_endless = any(
            frame.is_endless() and not raw.f_code.co_flags & inspect.CO_GENERATOR
            for frame, raw in zip(frames, self._own, strict=True)
        )
        return Outlook.ENDLESS if is_endless else Outlook.FINITE

    def _expects_empty(self) -> bool:
        return any("Empty" in each.f_code.co_names for each in self._own)

    def _is_blocked(self, innermost: _bytecode.Frame) -> bool:
        if any(
            innermost.is_at(use) and use.names[-1].endswith("_forever") for use in innermost.uses
        ):
            return True
        # A task or a thread may have been given the waiting function itself.
        for callee in self._frames[self._frames.index(self._own[-1]) :][:2]:
            if callee.f_code is asyncio.sleep.__code__:
                return bool(callee.f_locals["delay"] > SLEEP_MAX_S)
            if callee.f_code.co_name == "wait" and callee.f_code.co_filename in _WAITS:
                timeout_s = callee.f_locals.get("timeout")
                return timeout_s is None or timeout_s > SLEEP_MAX_S or innermost.is_looping()
        return False


def frames_from(innermost: FrameType | None) -> list[FrameType]:
    frames = []
    while innermost:
        frames.append(innermost)
        innermost = innermost.f_back
    return frames[::-1]


def _is_plumbing(frame: FrameType) -> bool:
    code = frame.f_code
    if code.co_filename == threading.__file__:
        return code.co_name in _STARTERS and code is not threading.Timer.run.__code__
    return code.co_filename.startswith(_origins.OURS) or code.co_filename.endswith(_PLUMBING)


def _queue_reads(frame: _bytecode.Frame) -> list[tuple[_bytecode.Use, Any]]:
    """A queue that the same code fills, and never reports on, is a pool of connections or such."""
    dotted = {use.names for use in frame.uses}
    reads = []
    for use in frame.uses:
        owner = use.names[:-1]
        if not owner or use.names[-1] not in ("get", "get_nowait"):
            continue
        is_filled = not dotted.isdisjoint([(*owner, "put"), (*owner, "put_nowait")])
        kind = type(found := frame.value_of(owner))
        is_queue = issubclass(kind, _QUEUES) or kind.__module__ == "multiprocessing.queues"
        if is_queue and (not is_filled or (*owner, "task_done") in dotted):
            reads.append((use, found))
    return reads


def _has_items(found: Any) -> bool:
    try:
        return not found.empty()
    except (OSError, ValueError):  # It has been closed.
        return False
