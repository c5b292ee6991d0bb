"""What a caller and its callee put in the bodies that the core carries between them.

A call's body is `ADDRESSES`, of a file for a large result and of one with the arguments, then the
arguments' parcel if there is no such file. The reply is a parcel, or empty if that is in the file;
its status is 200 for a value and 500 for an error. A stream is `ITEM`s, each with a parcel.
"""

import struct

from hotdesk.base import errors
from hotdesk.worker.calls import serialization

ADDRESSES = struct.Struct("6Q")
ITEM = struct.Struct("QQ")  # The status, as for a whole reply, and the parcel's size.

RETURNED, RAISED = 200, 500


def pack_error(error: BaseException) -> tuple[serialization.Parts, int]:
    return serialization.pack((errors.explain(error), serialization.pack_exception(error)))


def unpack_error(parcel: bytes | memoryview) -> tuple[BaseException | None, str]:
    """The exception, if it can be rebuilt here, and its traceback."""
    text, ways = serialization.unpack(parcel)
    return serialization.unpack_exception(ways), text
