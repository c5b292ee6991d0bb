"""A TMPDIR for each replica, where the framework's own server gives each a container.

The workers of other servers share one, and code that is right there may rely on that.
"""

import getpass
import os
import sys
import time

from hotdesk.base.errors import UserError
from hotdesk.worker import _control

_PATIENCE_S = 30  # The keeper may be removing a large folder.

_parent: str | None = None  # None: replicas share the server's.
_held: list[str] = []


def give_each_replica_its_own() -> None:
    """For an adapter, before the user's import."""
    global _parent
    import tempfile

    try:
        _parent = _parent or tempfile.gettempdir()
    except FileNotFoundError:  # Nothing can be written, which many a handler never tries.
        return
    # torch keeps compiled kernels below the temporary folder, and locks them for sharing.
    try:
        user = getpass.getuser()
    except (KeyError, OSError):
        user = f"uid_{os.getuid()}"
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", f"{_parent}/torchinductor_{user}")


def enter() -> None:
    """Waits for this process's folder, if it is to have one. The keeper makes and removes it."""
    if _parent is None:
        return
    folder = os.path.join(_parent, f"hd-{os.urandom(5).hex()}")  # A socket's path has 108 bytes.
    _held.append(folder)
    _control.send("holds", folder=folder)
    deadline = time.monotonic() + _PATIENCE_S
    while not os.path.isdir(folder):
        if time.monotonic() > deadline:
            raise UserError(f"cannot make {folder}. Set TMPDIR to another folder")
        time.sleep(0.001)
    os.environ["TMPDIR"] = folder
    vars(sys.modules["tempfile"])["tempdir"] = None


def hold_inherited() -> None:
    """In a fork of a shared constructor, whose files must last for as long as any replica."""
    for folder in _held:
        _control.send("holds", folder=folder)
