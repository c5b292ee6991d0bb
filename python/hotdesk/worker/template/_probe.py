"""Puts a question to a throwaway copy of this process, so that asking changes nothing here."""

import contextlib
import os
import select
import signal
import warnings
from collections.abc import Callable

_ANSWER_TIMEOUT_S = 60  # A copy of a process with threads can hang on a lock that one of them held.


def ask(question: Callable[[], int]) -> int | None:
    """None if the question raises, or if the copy dies or hangs."""
    reading, writing = os.pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Of forking with threads.
        copy = os.fork()
    if not copy:
        try:
            os.write(writing, b"%d" % question())
        finally:
            os._exit(0)
    os.close(writing)
    pipe = select.poll()
    pipe.register(reading, select.POLLIN)
    if pipe.poll(_ANSWER_TIMEOUT_S * 1000):
        answer = os.read(reading, 32)
    else:
        answer = b""
        os.kill(copy, signal.SIGKILL)
    os.close(reading)
    with contextlib.suppress(ChildProcessError):  # The user's handler has reaped it.
        os.waitpid(copy, 0)
    return int(answer) if answer else None
