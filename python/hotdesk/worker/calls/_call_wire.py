"""What a caller and its callee put in the bodies that the core carries between them.

A call's body is `ADDRESSES`: a file for a large result, and a file with the packed arguments. If
there is no such file, the arguments follow. The reply is a packed value (status 200) or error
(status 500), or is empty if that is in the file. A stream is `ITEM`s, each before a packed value.
"""

import struct

from hotdesk.base import errors
from hotdesk.worker.calls import serialization

ADDRESSES = struct.Struct("6Q")
ITEM = struct.Struct("QQ")  # The status, as for a whole reply, and the packed value's size.

RETURNED, RAISED = 200, 500


def pack_error(error: BaseException) -> tuple[serialization.Parts, int]:
    return serialization.pack((errors.explain(error), serialization.pack_exception(error)))


def unpack_error(packed: bytes | memoryview) -> tuple[BaseException | None, str]:
    """Returns the exception, if it can be rebuilt here, and its traceback."""
    text, forms = serialization.unpack(packed)
    return serialization.unpack_exception(forms), text
