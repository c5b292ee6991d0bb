"""`on_deployment` hooks and the like, which run once however many replicas start."""

import fcntl
import hashlib
import json
import os
from collections.abc import Callable

from hotdesk.worker.template import host


def path_for(*key: object) -> str:
    """Of a file that all replicas of this server can share, and that goes when the server does."""
    return os.path.join(host.scratch_folder(), hashlib.sha256(repr(key).encode()).hexdigest()[:32])


def run(action: Callable[[], None], *key: object) -> None:
    """Returns once some replica has run it to its end. If one fails, the next tries.

    Every caller gets the variables that it set, as BentoML's workers do from their supervisor.
    """
    with open(path_for("once", *key), "a+") as mark:
        fcntl.flock(mark, fcntl.LOCK_EX)
        try:
            mark.seek(0)
            if done := mark.read():
                os.environ.update(json.loads(done))
                return
            before = set(os.environ.items())
            action()
            mark.write(json.dumps(dict(set(os.environ.items()) - before)))
            mark.flush()
        finally:
            fcntl.flock(mark, fcntl.LOCK_UN)  # A process that the action forked has it open too.
