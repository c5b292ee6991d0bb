"""Finds where one request blocks the event loop while others are under way.

The core asks for this only of a replica that runs several requests at once. A thread then knocks on
the loop, and if no answer comes, looks at what the loop's thread is doing.
"""

import asyncio
import functools
import inspect
import os
import sys
import threading
import time
from types import FrameType

from hotdesk.base import origins
from hotdesk.worker import _control, _native

_WATCH_S = 3.0  # After each order.
_PAUSE_MIN_S, _PAUSE_MAX_S = 0.02, 0.25  # Between knocks. It grows while they are answered.
_PATIENCE_S = 0.025

_NOT_THEIRS = origins.OURS, "<"  # The second is frozen or generated.
_BATCHING = os.path.join(origins.OURS, "worker", "batching", "batcher.py")


class LoopWatch:
    """Make it on the loop's thread."""

    def __init__(self, consumer: _native.Consumer) -> None:
        self._consumer = consumer
        self._loop = asyncio.get_running_loop()
        self._loop_thread = threading.get_ident()
        self._until = 0.0
        self._thread: threading.Thread | None = None

    def renew(self) -> None:
        self._until = time.monotonic() + _WATCH_S
        if not (self._thread and self._thread.is_alive()):
            self._thread = threading.Thread(target=self._watch, name="hotdesk-watch", daemon=True)
            self._thread.start()

    def _watch(self) -> None:
        pause_s = _PAUSE_MIN_S
        while time.monotonic() < self._until:
            time.sleep(pause_s)
            was_late = self._consumer.running > 1 and self._knock()
            pause_s = _PAUSE_MIN_S if was_late else min(pause_s * 1.1, _PAUSE_MAX_S)

    def _knock(self) -> bool:
        answered, began = threading.Event(), time.monotonic()
        self._loop.call_soon_threadsafe(answered.set)
        if answered.wait(_PATIENCE_S):
            return False
        place = _find_culprit(sys._current_frames().get(self._loop_thread))
        has_neighbours = self._consumer.running > 1
        answered.wait()
        if place and has_neighbours:
            seconds = time.monotonic() - began
            tell = functools.partial(_control.send, "blocked", seconds=seconds, at=place)
            self._loop.call_soon_threadsafe(tell)
        return True


def _find_culprit(frame: FrameType | None) -> str | None:
    """None if no handler is running, as when the process merely waits for a core."""
    frames: list[FrameType] = []  # The innermost first.
    while frame:
        frames.append(frame)
        frame = frame.f_back
    if any(each.f_code.co_filename == _BATCHING for each in frames):
        return None  # A batch runs for all of them.
    theirs = [each for each in frames if not each.f_code.co_filename.startswith(_NOT_THEIRS)]
    users = [each for each in theirs if not origins.is_library(each.f_code.co_filename)]
    # A plain `def` that runs on the loop is to blame if no coroutine of the user's called it.
    culprits = [*filter(_is_async, users), *reversed(users), *filter(_is_async, theirs)]
    if not culprits:
        return None
    code = culprits[0].f_code
    place = f"{code.co_filename[-200:]}:{culprits[0].f_lineno} in {code.co_name[:50]}"
    return place.encode(errors="replace").decode()


def _is_async(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR))
