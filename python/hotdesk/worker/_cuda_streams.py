"""Gives each member of a process a CUDA stream, so that its kernels do not queue behind others.

The stream is the driver's, lent to both torch and CuPy, since code that mixes them counts on their
sharing one. It is a blocking stream, unlike those that torch makes: it waits for the default
stream and the default stream for it. So whatever we cannot move onto it, such as the constructor's
work or another library's, stays in order, and costs only overlap.
"""

import os
import sys
import threading

from hotdesk.worker import _gpu


class _Thread(threading.local):
    """The stream that each framework was last given on this thread."""

    torch: int | None = None
    cupy: int | None = None


_thread = _Thread()
_lock = threading.Lock()
_streams: dict[int, int | None] = {}  # By member; None until there is a context to make it in.


def allow(member: int) -> None:
    """Once every constructor has returned. What they share was made on the default stream."""
    _streams[member] = None
    os.register_at_fork(after_in_child=_streams.clear)  # A child can make no CUDA call.


def follow(member: int) -> None:
    """Before a thread runs a member's call. A framework that starts later is caught at the next."""
    cuda, cupy = _gpu.torch_cuda(), sys.modules.get("cupy")
    if not (cuda or cupy) or not (stream := _stream_of(member)):
        return
    if cuda and _thread.torch != stream:
        cuda.set_stream(cuda.ExternalStream(stream))
        _thread.torch = stream
    # Another thread may be halfway through importing it.
    if cupy and _thread.cupy != stream and hasattr(getattr(cupy, "cuda", None), "ExternalStream"):
        cupy.cuda.ExternalStream(stream).use()
        _thread.cupy = stream


def _stream_of(member: int) -> int | None:
    if member in _streams and not _streams[member]:
        with _lock:
            _streams[member] = _streams[member] or _gpu.create_stream()
    return _streams.get(member)
