"""Watches a library's import for per-process state that `_audit` cannot see, such as a saved pid.

`sys.addaudithook` would see more, but its hook could never be removed from the replicas.
"""

import atexit
import contextlib
import functools
import os
import random
import sys
import tempfile
import time
import traceback
import uuid
from collections.abc import Iterator
from types import FrameType
from typing import Any

from hotdesk.base.import_hooks import after_import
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
    """Adds the block's first per-process state to `found`, as words that follow "its import"."""
    earlier, is_over = _generator_states(), False

    def add_generators(_: object) -> None:
        if not is_over:
            earlier.update(_generator_states() | earlier)

    def note(what: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not found and _is_suspect(sys._getframe(2)):
            found.append(what)
        return original(*args, **kwargs)

    after_import("numpy.random", add_generators)
    after_import("torch", add_generators)
    hooks = [
        Interception(owner, name, functools.partial(note, what))
        for owner, name, what in _WATCHED
        if hasattr(owner, name)
    ]
    try:
        yield
    finally:
        is_over = True
        for hook in hooks:
            hook.end()
    now = _generator_states()
    if any(now.get(name) != state for name, state in earlier.items()):
        found.append("used a global random generator")


def _generator_states() -> dict[str, object]:
    """Returns the state of each global generator whose library has been imported."""
    found: dict[str, object] = {"random": random.getstate()}
    if get_state := getattr(sys.modules.get("numpy.random.mtrand"), "get_state", None):
        state = get_state(legacy=False)["state"]
        found["numpy"] = [
            each.tobytes() if hasattr(each, "tobytes") else each for each in state.values()
        ]
    if generator := getattr(sys.modules.get("torch"), "default_generator", None):
        found["torch"] = generator.get_state().tolist()
    return found


def _is_suspect(caller: FrameType) -> bool:
    """Whether a call is part of the import of a library that is not known to be safe."""
    if caller.f_globals.get("__name__") == "logging":  # Each record has the pid.
        return False
    stack = (frame for frame, _ in traceback.walk_stack(caller))  # The innermost first.
    importing = [str(f.f_globals.get("__name__")) for f in stack if f.f_code.co_name == "<module>"]
    return not (
        any(map(libraries.is_standard, importing[:1]))
        or any(map(libraries.is_well_known, importing))
    )
