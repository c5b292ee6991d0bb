"""Finds where one request blocks the event loop while others are under way.

The core asks for this only of a replica that runs several requests at once. A thread then pings the
loop, and if no answer comes, samples the stack of the loop's thread.
"""

import asyncio
import functools
import inspect
import os
import sys
import threading
import time
import traceback
from types import FrameType

from hotdesk.base import origins
from hotdesk.worker import _control, _native

_WATCH_S = 3.0  # How long to watch after each "watch_loop" message.
_PAUSE_MIN_S, _PAUSE_MAX_S = 0.02, 0.25  # The pause grows while pings are answered.
_PING_TIMEOUT_S = 0.025

_INTERNAL_PREFIXES = origins.OURS, "<"  # "<" begins the name of frozen or generated code.
_BATCHING = os.path.join(origins.OURS, "worker", "batching", "batcher.py")


class LoopWatch:
    """Create it on the loop's thread."""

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
            was_late = self._consumer.running > 1 and self._ping()
            pause_s = _PAUSE_MIN_S if was_late else min(pause_s * 1.1, _PAUSE_MAX_S)

    def _ping(self) -> bool:
        """Returns whether the loop answered late, and if so reports where it was blocked."""
        answered, began = threading.Event(), time.monotonic()
        self._loop.call_soon_threadsafe(answered.set)
        if answered.wait(_PING_TIMEOUT_S):
            return False
        location = _find_culprit(sys._current_frames().get(self._loop_thread))
        delays_others = self._consumer.running > 1
        answered.wait()
        if location and delays_others:
            seconds = time.monotonic() - began
            report = functools.partial(_control.send, "blocked", seconds=seconds, at=location)
            self._loop.call_soon_threadsafe(report)
        return True


def _find_culprit(innermost: FrameType | None) -> str | None:
    """Returns the blocking line, or None if no handler runs, as when waiting for a CPU."""
    frames = [frame for frame, _ in traceback.walk_stack(innermost)] if innermost else []
    if any(each.f_code.co_filename == _BATCHING for each in frames):
        return None  # A batch runs on behalf of all the requests.
    external = [
        each for each in frames if not each.f_code.co_filename.startswith(_INTERNAL_PREFIXES)
    ]
    users = [each for each in external if not origins.is_library(each.f_code.co_filename)]
    # A plain `def` that runs on the loop is to blame if no coroutine of the user's called it.
    culprits = [*filter(_is_async, users), *reversed(users), *filter(_is_async, external)]
    if not culprits:
        return None
    code = culprits[0].f_code
    location = f"{code.co_filename[-200:]}:{culprits[0].f_lineno} in {code.co_name[:50]}"
    return location.encode(errors="replace").decode()


def _is_async(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR))
