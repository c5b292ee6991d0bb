"""Gives each consumer of a process a CUDA stream, so that its kernels do not queue behind others.

The driver creates the stream, and torch and CuPy both use it, since code that mixes them expects
one stream. It is a blocking stream, unlike those that torch makes: it waits for the default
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
_streams: dict[int, int | None] = {}  # By consumer index. None until there is a CUDA context.


def enable(index: int) -> None:
    """Call it after every constructor, so that what they share is made on the default stream."""
    _streams[index] = None
    os.register_at_fork(after_in_child=_streams.clear)  # A child can make no CUDA call.


def use(index: int) -> None:
    """Moves the calling thread to a consumer's stream, in each framework that has started CUDA."""
    cuda, cupy = _gpu.torch_cuda(), sys.modules.get("cupy")
    if not (cuda or cupy) or not (stream := _stream_of(index)):
        return
    if cuda and _thread.torch != stream:
        cuda.set_stream(cuda.ExternalStream(stream))
        _thread.torch = stream
    # Another thread may be halfway through importing it.
    if cupy and _thread.cupy != stream and hasattr(getattr(cupy, "cuda", None), "ExternalStream"):
        cupy.cuda.ExternalStream(stream).use()
        _thread.cupy = stream


def _stream_of(index: int) -> int | None:
    if index in _streams and not _streams[index]:
        with _lock:
            _streams[index] = _streams[index] or _gpu.create_stream()
    return _streams.get(index)
