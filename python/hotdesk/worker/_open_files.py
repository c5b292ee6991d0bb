"""Writes out the files that the app has left open, as Python would while it tears itself down.

A replica skips that teardown, which takes a second with torch loaded and blocks if it is parked.
"""

import contextlib
import ctypes
import gc
import io
import os
import stat
import sys
from typing import Any

_BUFFERS = io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom
# Files of these types are complete only once they are closed.
_CONTAINERS = {
    "gzip": "GzipFile",
    "bz2": "BZ2File",
    "lzma": "LZMAFile",
    "zipfile": "ZipFile",
    "shelve": "Shelf",
}


def flush() -> None:
    if not _has_written_file():  # Skip the scan: it is slow, and copies copy-on-write pages.
        return
    named = (getattr(sys.modules.get(module), name, None) for module, name in _CONTAINERS.items())
    containers = tuple(kind for kind in named if isinstance(kind, type))
    gc.unfreeze()
    wanted_kinds: list[type] = [*_BUFFERS, *containers]
    for kind in wanted_kinds:
        wanted_kinds += type.__subclasses__(kind)
    wanted = set(map(id, wanted_kinds))  # `isinstance` would run the code of lazy proxies.
    found: list[Any] = [each for each in gc.get_objects() if id(type(each)) in wanted]
    # Flush before and after closing: a buffer may write into a GzipFile, or be written by one.
    for kinds, method in (_BUFFERS, "flush"), (containers, "close"), (_BUFFERS, "flush"):
        for each in found:
            with contextlib.suppress(Exception):
                if issubclass(type(each), kinds) and (method == "close" or each.writable()):
                    getattr(each, method)()
    ctypes.CDLL(None).fflush(None)


def _has_written_file() -> bool:
    try:
        names = os.listdir("/proc/self/fd")
    except OSError:  # Out of file descriptors, so assume that there is one.
        return True
    for fd in map(int, names):
        with contextlib.suppress(OSError):
            about, may_write = os.fstat(fd), os.lstat(f"/proc/self/fd/{fd}").st_mode & stat.S_IWUSR
            if fd > 2 and may_write and stat.S_ISREG(about.st_mode) and about.st_nlink:
                return True
    return False
