"""Watches a library's import for state that belongs to one process, and that the audit cannot see.

An audit hook would see more, but could never be removed from the replicas.
"""

import atexit
import contextlib
import functools
import os
import random
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from types import FrameType
from typing import Any

from hotdesk.environments import libraries
from hotdesk.worker.template._intercepting import Interception

_TEMPORARY = "used the temporary folder"
_ENTROPY = "drew a random id or seed"

_WATCHED: list[tuple[Any, str, str]] = [
    (tempfile, "_gettempdir", _TEMPORARY),
    (tempfile, "_get_candidate_names", _TEMPORARY),
    (os, "urandom", _ENTROPY),
    (os, "getrandom", _ENTROPY),
    (random, "_urandom", _ENTROPY),
    (uuid, "uuid1", _ENTROPY),
    (time, "time_ns", "read the clock in nanoseconds"),
    (random.Random, "seed", "made a random generator"),
    (os, "getpid", "read its process id"),
    (atexit, "register", "registered an exit handler"),
]


@contextlib.contextmanager
def watching(found: list[str]) -> Iterator[None]:
    """Adds the first such state to `found`, in words that complete "its import ..."."""

    def note(what: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not found and _is_suspect(sys._getframe(2)):
            found.append(what)
        return original(*args, **kwargs)

    hooks = [
        Interception(owner, name, functools.partial(note, what))
        for owner, name, what in _WATCHED
        if hasattr(owner, name)
    ]
    try:
        yield
    finally:
        for hook in hooks:
            hook.end()


def _is_suspect(caller: FrameType) -> bool:
    if caller.f_globals.get("__name__") == "logging":  # Each record has the pid.
        return False
    importing: list[str] = []  # The innermost first.
    frame: FrameType | None = caller
    while frame:
        if frame.f_code.co_name == "<module>":
            importing.append(str(frame.f_globals.get("__name__")))
        frame = frame.f_back
    return not (
        any(map(libraries.is_standard, importing[:1]))
        or any(map(libraries.is_well_known, importing))
    )
