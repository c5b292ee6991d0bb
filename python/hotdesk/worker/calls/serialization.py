"""Python values as bytes, with their arrays set apart so that a reader need not copy them.

A parcel is a count, that many sizes, and that many parts: a pickle, then its out-of-band buffers.
"""

import contextlib
import pickle
import struct
from typing import Any

_NUMBER = struct.Struct("Q")
_ALIGNMENT = 64

Parts = list[bytes | memoryview]


class Copied:
    """It is unpacked as its value, whose arrays are then copies that may be written to."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle  # type: ignore[import-untyped]

        # Protocol 5 would keep an array read-only that was so.
        return pickle.loads, (pickle.PickleBuffer(cloudpickle.dumps(self._value, protocol=4)),)


def pack(value: Any) -> tuple[Parts, int]:
    """The parts, which borrow the value's arrays, and their size in all."""
    import cloudpickle  # Slow, and most apps make no call.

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
