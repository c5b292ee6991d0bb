"""What the apps do besides answering. Each effect is a line of the file `effects`."""

import asyncio
import functools
import os
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

JOB_S = 0.4  # Long enough that some job is under way whenever a replica is told to leave.
NOISE = "~" * 199
_STDOUT_LINES_MAX = 500  # More than a pipe holds, and too few to crowd out the access log.

_pool = ThreadPoolExecutor(1)


@functools.cache
def _journal():
    return os.open("effects", os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def _note(effect, number):
    os.write(_journal(), b"%b %d %d\n" % (effect, number, os.getpid()))


def note_run(number):
    """Records that a request which must not be repeated has run."""
    _note(b"run", number)


@functools.cache
def state():
    """Stands for what a replica has gathered. No other replica has the same."""
    return uuid.uuid4().hex


async def work(number, seconds=JOB_S):
    _note(b"begun", number)
    await asyncio.sleep(seconds)
    _note(b"done", number)


def _finish(number, due_s):
    time.sleep(max(0, due_s - time.monotonic()))
    _note(b"done", number)


def work_in_pool(number):
    """Jobs queue up, but the pool's backlog is never longer than one of them."""
    _note(b"begun", number)
    _pool.submit(_finish, number, time.monotonic() + JOB_S)


def work_in_thread(number):
    _note(b"begun", number)
    arguments = number, time.monotonic() + JOB_S
    threading.Thread(target=_finish, args=arguments, daemon=False).start()


def chatter(size):
    """Prints about `size` bytes, both through Python and as a C library does."""
    for index in range(size // (2 * len(NOISE))):
        if index < _STDOUT_LINES_MAX:
            print(NOISE)
        print(NOISE, file=sys.stderr)
        os.write(2, f"{NOISE}\n".encode())
