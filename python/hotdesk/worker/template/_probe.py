"""Runs a query in a throwaway fork, so that its side effects stay out of this process."""

import contextlib
import os
import select
import signal
import warnings
from collections.abc import Callable

_ANSWER_TIMEOUT_S = 60  # A fork of a process with threads can hang on a lock that one of them held.


def ask(question: Callable[[], int]) -> int | None:
    """Returns the answer, or None if `question` raises, or if the fork dies or hangs."""
    reading, writing = os.pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # About forking with threads.
        child = os.fork()
    if not child:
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
        os.kill(child, signal.SIGKILL)
    os.close(reading)
    with contextlib.suppress(ChildProcessError):  # The user's handler has reaped it.
        os.waitpid(child, 0)
    return int(answer) if answer else None
