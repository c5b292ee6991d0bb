"""Unnamed files in memory, through which large packed values cross between processes.

The caller owns the files of both directions, and the callee opens them through /proc, so nothing
outlives the last process to use it. A mapping holds a shared lock, which tells the owner when it
may write there again. Files are reused because faulting in fresh pages costs more than the copy.
"""

import ctypes
import fcntl
import mmap
import os
import threading
import weakref
from contextlib import AbstractContextManager

from hotdesk.worker.calls.serialization import Parts

BYTES_MIN = 128 << 10  # Below this, a socket is faster than a mapping.

_WRITTEN_MAX = 8
_WRITTEN_BYTES_MAX = 256 << 20
_EXPIRY_S = 1
_EMPTY_MAX = 128

Address = tuple[int, ...]  # A pid, its descriptor, and the inode.

NOWHERE: Address = 0, 0, 0

# Call libc's mmap: Python's keeps a descriptor per mapping, and users keep arrays by the thousand.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long
_libc.mmap.restype = ctypes.c_void_p
_libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
_MAP_FAILED = ctypes.c_void_p(-1).value


def can_share() -> bool:
    """Whether others can open our files. A process that has gained privileges hides them."""
    try:
        return os.stat(f"/proc/{os.getpid()}/fd").st_uid == os.geteuid()
    except OSError:
        return False


def _open(address: Address) -> int:
    """Opens a shared file. Raises FileNotFoundError once it is closed, even if its fd is reused."""
    pid, fd, inode = address
    handle = os.open(f"/proc/{pid}/fd/{fd}", os.O_PATH)
    try:
        path = f"/proc/self/fd/{handle}"
        if os.fstat(handle).st_ino != inode or "memfd:" not in os.readlink(path):
            raise FileNotFoundError("the caller has given up the call")
        return os.open(path, os.O_RDWR)
    finally:
        os.close(handle)


def write(address: Address, parts: Parts) -> None:
    with open(_open(address), "wb") as file:
        file.writelines(parts)
        file.truncate()


def view(address: Address) -> memoryview:
    """Maps a file. The mapping lasts as long as any view of it.

    The view is read-only, but torch ignores that, so the mapping is copy-on-write.
    """
    fd = _open(address)
    try:
        fcntl.flock(fd, fcntl.LOCK_SH)
        size = os.fstat(fd).st_size
        start = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE, fd, 0)
        if start == _MAP_FAILED:
            raise OSError(ctypes.get_errno(), f"cannot map {size:,} bytes of shared memory")
    finally:
        os.close(fd)
    # ctypes makes a type for each length, so lengths are rounded up.
    memory = (ctypes.c_char * (1 << size.bit_length())).from_address(start)
    weakref.finalize(memory, _libc.munmap, start, size).atexit = False
    return memoryview(memory).cast("B")[:size].toreadonly()


class SharedFile:
    def __init__(self) -> None:
        self._fd = os.memfd_create("hotdesk-call")
        self.address: Address = os.getpid(), self._fd, os.fstat(self._fd).st_ino
        self.size = 0  # As of `update_size`.

    def update_size(self) -> None:
        self.size = os.fstat(self._fd).st_size

    def is_viewed(self) -> bool:
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return True
        fcntl.flock(self._fd, fcntl.LOCK_UN)
        return False

    def close(self) -> None:
        os.close(self._fd)


class FilePool:
    """Keeps files for reuse between calls. Files that hold memory are closed within a second."""

    def __init__(self, lock: AbstractContextManager[object]) -> None:
        self._lock = lock
        self._empty: list[SharedFile] = []
        self._written: list[SharedFile] = []  # The oldest is first.
        self._is_timed = False

    def take(self) -> SharedFile:
        with self._lock:
            for index, file in enumerate(self._written):
                if not file.is_viewed():
                    return self._written.pop(index)
            return self._empty.pop() if self._empty else SharedFile()

    def give(self, file: SharedFile) -> None:
        """Returns a file to the pool. If a callee may still open it, close it instead."""
        with self._lock:
            (self._written if file.size else self._empty).append(file)
            if len(self._empty) > _EMPTY_MAX:
                self._empty.pop().close()
            if file.size:
                self._limit_memory()

    def _limit_memory(self) -> None:
        files = self._written
        while len(files) > _WRITTEN_MAX or sum(file.size for file in files) > _WRITTEN_BYTES_MAX:
            files.pop(0).close()
        if not self._is_timed:
            self._is_timed = True
            timer = threading.Timer(_EXPIRY_S, self._expire)
            timer.daemon = True
            timer.start()

    def _expire(self) -> None:
        with self._lock:
            self._is_timed = False
            while self._written:
                self._written.pop().close()

    def abandon(self) -> None:
        """Closes the files in a forked child. Skips the lock, which may be held for good there."""
        for file in *self._empty, *self._written:
            file.close()
