"""A TMPDIR for each replica, where the framework's own server gives each a container.

Elsewhere replicas share one TMPDIR, as other servers' workers do, since apps may rely on that.
"""

import getpass
import os
import sys
import time

from hotdesk.base.errors import UserError
from hotdesk.worker import _control

_TIMEOUT_S = 30  # The supervisor may be removing a large folder.

_parent: str | None = None  # Where replicas' folders go. None: they share the server's TMPDIR.
_folders: list[str] = []


def give_each_replica_its_own() -> None:
    """Gives each replica its own TMPDIR. An adapter calls this before the user's import."""
    global _parent
    import tempfile

    try:
        _parent = _parent or tempfile.gettempdir()
    except FileNotFoundError:  # Nothing can be written, but many handlers never try.
        return
    # Keep torch's kernel cache shared: it defaults to the temporary folder, and has its own locks.
    try:
        user = getpass.getuser()
    except (KeyError, OSError):
        user = f"uid_{os.getuid()}"
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", f"{_parent}/torchinductor_{user}")


def enter() -> None:
    """Has the supervisor make this process's folder, if it is to have one, and waits for it."""
    if _parent is None:
        return
    folder = os.path.join(_parent, f"hd-{os.urandom(5).hex()}")  # A socket's path has 108 bytes.
    _folders.append(folder)
    _control.send("temp_folder", folder=folder)
    deadline = time.monotonic() + _TIMEOUT_S
    while not os.path.isdir(folder):
        if time.monotonic() > deadline:
            raise UserError(f"cannot make {folder}. Set TMPDIR to another folder")
        time.sleep(0.001)
    os.environ["TMPDIR"] = folder
    vars(sys.modules["tempfile"])["tempdir"] = None


def keep_inherited() -> None:
    """Keeps a shared constructor's folder for as long as this fork lives."""
    for folder in _folders:
        _control.send("temp_folder", folder=folder)
