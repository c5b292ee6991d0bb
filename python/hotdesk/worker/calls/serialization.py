"""Python values as bytes, with their arrays set apart so that a reader need not copy them.

A packed value is a count, then that many sizes and parts: a pickle and its out-of-band buffers.

A call's body is `ADDRESSES`: a file for a large result, and a file with the packed arguments. If
there is no such file, the arguments follow. The reply is a packed value (status 200) or error
(status 500), or is empty if that is in the file. A stream is `ITEM`s, each before a packed value.
"""

import contextlib
import pickle
import struct
from typing import Any

ADDRESSES = struct.Struct("6Q")
ITEM = struct.Struct("QQ")  # The status, as for a whole reply, and the packed value's size.
RETURNED, RAISED = 200, 500

_NUMBER = struct.Struct("Q")
_ALIGNMENT = 64

Parts = list[bytes | memoryview]


class Copied:
    """Wraps a value so that its arrays are unpacked as writable copies."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle  # type: ignore[import-untyped]

        # Use protocol 4: with 5, a read-only array would be unpacked read-only.
        return pickle.loads, (pickle.PickleBuffer(cloudpickle.dumps(self._value, protocol=4)),)


def pack(value: Any) -> tuple[Parts, int]:
    """Returns the parts, which borrow the value's arrays, and their total size."""
    import cloudpickle  # Imported late: it is slow to import, and most apps make no call.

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


def unpack(packed: bytes | memoryview) -> Any:
    """Rebuilds a value from `pack`'s bytes. Its arrays are read-only views of `packed`."""
    view = memoryview(packed)
    (count,) = _NUMBER.unpack_from(view)
    pickle_size, *sizes = struct.unpack_from(f"{count}Q", view, _NUMBER.size)
    end = _NUMBER.size * (count + 1) + pickle_size
    pickled, buffers = view[end - pickle_size : end], []
    for size in sizes:
        end += -end % _ALIGNMENT + size
        buffers.append(view[end - size : end])
    return pickle.loads(pickled, buffers=buffers)


def pack_exception(error: BaseException) -> list[bytes]:
    """Packs an exception in several forms, the most faithful first, since few survive a pickle."""
    kind, forms = type(error), []
    for form in error, (kind, error.args, vars(error)), (kind, (str(error),), dict[str, Any]()):
        with contextlib.suppress(Exception):
            forms.append(b"".join(pack(form)[0]))
    return forms


def unpack_exception(forms: list[bytes]) -> BaseException | None:
    for form in forms:
        with contextlib.suppress(Exception):
            found = unpack(form)
            if isinstance(found, BaseException):
                return found
            # Bypass `__init__`: most exceptions fail to unpickle when it is called with `args`.
            kind, args, attributes = found
            error: BaseException = kind.__new__(kind)
            error.args = args
            vars(error).update(attributes)
            return error
    return None
