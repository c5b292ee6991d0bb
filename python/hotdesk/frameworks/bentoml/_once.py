"""`on_deployment` hooks and the like, which run once however many replicas start."""

import fcntl
import hashlib
import inspect
import os
from collections.abc import Callable

from hotdesk.worker import host


def path_for(*key: object) -> str:
    """Of a file that all replicas of this server can share, and that goes when the server does."""
    return os.path.join(host.scratch_folder(), hashlib.sha256(repr(key).encode()).hexdigest()[:32])


def run(action: Callable[[], None], *key: object) -> None:
    """Returns once some replica has run it to its end. If one fails, the next tries."""
    with open(path_for("once", *key), "ab") as mark:
        fcntl.flock(mark, fcntl.LOCK_EX)
        try:
            if not os.fstat(mark.fileno()).st_size:
                action()
                os.write(mark.fileno(), b"done")
        finally:
            fcntl.flock(mark, fcntl.LOCK_UN)  # A process that the action forked has it open too.


def edition_of(thing: object) -> object:
    """Changes when the file that defines it does, so that deploying new code runs hooks again."""
    try:
        return os.stat(inspect.getfile(thing)).st_mtime_ns  # type: ignore[arg-type]
    except (TypeError, OSError):
        return None
