"""Runs an action, such as an `on_deployment` hook, once however many replicas start."""

import fcntl
import hashlib
import json
import os
from collections.abc import Callable

from hotdesk.worker.template import host


def path_for(*key: object) -> str:
    """Returns the path of a file that all replicas share, and that is deleted with the server."""
    return os.path.join(host.scratch_folder(), hashlib.sha256(repr(key).encode()).hexdigest()[:32])


def run(action: Callable[[], None], *key: object) -> None:
    """Returns once one replica has completed the action. If a replica fails, the next one tries.

    Every caller gets the environment variables that the action set, as BentoML's workers do.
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
            fcntl.flock(mark, fcntl.LOCK_UN)  # Closing won't unlock it if the action forked.
