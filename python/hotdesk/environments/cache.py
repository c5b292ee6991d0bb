"""The disk cache of what hotdesk installs, downloads or unpacks, at `ROOT/v1/KIND/KEY`.

An entry is a folder that is built under another name and then renamed, so one that exists is
whole. Reading takes no lock, and works on a read-only disk.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator

from hotdesk.base.errors import UserError, note

LAYOUT = "v1"

_REMEDY = "Set HOTDESK_CACHE_DIR to a folder that you can write to, on a disk with room"


def key_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def usual_folder(program: str) -> str:
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.abspath(os.path.join(base, program))


def can_write(folder: str) -> bool:
    """Whether a file can be made in the folder, which this creates if need be."""
    try:
        os.makedirs(folder, 0o700, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True


def holds(path: str) -> bool:
    return path.startswith((_chosen_root() + os.sep, _fallback_root() + os.sep))


def find(kind: str, key: str) -> str | None:
    """Returns the path of a file or an entry, if there is one."""
    roots = [_fallback_root()] if _is_private(_fallback_root()) else []
    paths = (os.path.join(root, kind, key) for root in [_chosen_root(), *roots])
    return next(filter(os.path.exists, paths), None)


def folder_for(kind: str) -> str:
    """Returns a writable folder for entries of this kind."""
    root = _chosen_root()
    if not can_write(root):
        chosen, root = root, _fallback_root()
        if os.environ.get("HOTDESK_CACHE_DIR") or not (can_write(root) and _is_private(root)):
            raise UserError(f"cannot write to the cache in {chosen}. {_REMEDY}")
    folder = os.path.join(root, kind)
    with explaining():
        os.makedirs(folder, exist_ok=True)
    return folder


def provide(kind: str, key: str, what: str, build: Callable[[str], None]) -> str:
    """Returns an entry's path. If it is new, `build` fills an empty folder, in one process only."""
    if found := find(kind, key):
        return found
    path = os.path.join(folder_for(kind), key)
    draft = f"{path}.part"
    with explaining(), _locked(f"{path}.lock", what):
        if not os.path.exists(path):
            shutil.rmtree(draft, ignore_errors=True)  # Left by a process that was killed.
            try:
                os.mkdir(draft)
                build(draft)
                os.rename(draft, path)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
    return path


@contextlib.contextmanager
def explaining() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot write to the cache: {error}. {_REMEDY}") from None


@contextlib.contextmanager
def _locked(path: str, what: str) -> Iterator[None]:
    with open(path, "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            note(f"waiting for another process, which is preparing {what}")
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _chosen_root() -> str:
    chosen = os.environ.get("HOTDESK_CACHE_DIR") or usual_folder("hotdesk")
    return os.path.join(os.path.abspath(chosen), LAYOUT)


def _fallback_root() -> str:
    """Returns the cache to use when the home folder is read-only or absent."""
    parent = os.path.abspath(os.environ.get("TMPDIR") or "/tmp")
    return os.path.join(parent, f"hotdesk-cache-{os.geteuid()}-{LAYOUT}")


def _is_private(folder: str) -> bool:
    """Whether only we can write to `folder`. We run its code, and anyone can make one in /tmp."""
    try:
        status = os.lstat(folder)
    except OSError:
        return False
    is_ours = status.st_uid == os.geteuid() and not status.st_mode & 0o022
    return is_ours and stat.S_ISDIR(status.st_mode)
