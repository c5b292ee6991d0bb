"""Python values as bytes, with their arrays set apart so that a reader need not copy them.

A parcel is a count, that many sizes, and that many parts: a pickle, then its out-of-band buffers.
A large one travels in a file in memory that has no name. The caller owns the files of both
directions, and the callee opens them through /proc, so nothing outlives the last process to use it.
"""

import contextlib
import mmap
import os
import pickle
import struct
from typing import Any

SHARED_BYTES_MIN = 128 << 10  # Below this, a socket is faster than a mapping.

_NUMBER = struct.Struct("Q")
_ALIGNMENT = 64

Parts = list[bytes | memoryview]
Address = tuple[int, int, int]  # Of a shared file: a pid, its descriptor, and the inode.

NOWHERE: Address = 0, 0, 0


def pack(value: Any) -> tuple[Parts, int]:
    """The parts, which borrow the value's arrays, and their size in all."""
    import cloudpickle  # type: ignore[import-untyped]  # Slow, and most apps make no call.

    buffers: list[pickle.PickleBuffer] = []
    pickled = cloudpickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    views = [buffer.raw() for buffer in buffers]
    sizes = struct.pack(f"{len(views) + 2}Q", len(views) + 1, len(pickled), *map(len, views))
    parts: Parts = [sizes, pickled]
    size = len(sizes) + len(pickled)
    for view in views:
        padding = bytes(-size % _ALIGNMENT)
        parts += padding, view
        size += len(padding) + len(view)
    return parts, size


def unpack(parcel: bytes | memoryview) -> Any:
    """Its arrays are read-only views of the parcel."""
    view = memoryview(parcel)
    (count,) = _NUMBER.unpack_from(view)
    pickle_size, *sizes = struct.unpack_from(f"{count}Q", view, _NUMBER.size)
    end = _NUMBER.size * (count + 1) + pickle_size
    pickled, buffers = view[end - pickle_size : end], []
    for size in sizes:
        end += -end % _ALIGNMENT + size
        buffers.append(view[end - size : end])
    return pickle.loads(pickled, buffers=buffers)


def pack_exception(error: BaseException) -> list[bytes]:
    """In several ways, the most faithful first, since few of users' exceptions survive a pickle."""
    kind, ways = type(error), []
    for way in error, (kind, error.args, vars(error)), (kind, (str(error),), dict[str, Any]()):
        with contextlib.suppress(Exception):
            ways.append(b"".join(pack(way)[0]))
    return ways


def unpack_exception(ways: list[bytes]) -> BaseException | None:
    for way in ways:
        with contextlib.suppress(Exception):
            found = unpack(way)
            if isinstance(found, BaseException):
                return found
            # A pickle calls the constructor with `args`, which is where most of them fail.
            kind, args, attributes = found
            error: BaseException = kind.__new__(kind)
            error.args = args
            vars(error).update(attributes)
            return error
    return None


def can_share() -> bool:
    """A process that has gained privileges hides its descriptors from the others."""
    try:
        return os.stat(f"/proc/{os.getpid()}/fd").st_uid == os.geteuid()
    except OSError:
        return False


class SharedFile:
    def __init__(self, fd: int) -> None:
        self._fd = fd
        self.address: Address = os.getpid(), fd, os.fstat(fd).st_ino

    @classmethod
    def new(cls) -> "SharedFile":
        return cls(os.memfd_create("hotdesk-call"))

    @classmethod
    def holding(cls, parts: Parts) -> "SharedFile":
        file = cls.new()
        try:
            file.write(parts)
        except BaseException:
            file.close()
            raise
        return file

    @classmethod
    def open(cls, address: Address) -> "SharedFile":
        """Raises FileNotFoundError if its owner has closed it, even if the number is reused."""
        pid, fd, inode = address
        handle = os.open(f"/proc/{pid}/fd/{fd}", os.O_PATH)
        try:
            path = f"/proc/self/fd/{handle}"
            if os.fstat(handle).st_ino != inode or "memfd:" not in os.readlink(path):
                raise FileNotFoundError("the caller has given up the call")
            return cls(os.open(path, os.O_RDWR))
        finally:
            os.close(handle)

    def write(self, parts: Parts) -> None:
        for part in parts:
            rest = memoryview(part)
            while rest:
                rest = rest[os.write(self._fd, rest) :]

    def map(self) -> memoryview:
        """The memory lasts as long as any view of it."""
        flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
        return memoryview(mmap.mmap(self._fd, 0, flags=flags, prot=mmap.PROT_READ))

    def close(self) -> None:
        os.close(self._fd)
