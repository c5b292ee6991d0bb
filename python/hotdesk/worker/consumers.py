"""Which replica the calling thread works for, where `replicas_per_process` puts several in one.

Those replicas are the process's consumers, indexed from 0. Each has a thread that runs its event
loop. Any other thread works for the consumer that started it, and a pool's thread for the consumer
whose call it is running. With one consumer, none of this is set up.

Each consumer has a CUDA stream, so that its kernels do not queue behind another's. The driver
creates the stream, and torch and CuPy both use it, since code that mixes them expects one stream.
It is a blocking stream, unlike those that torch makes: it waits for the default stream and the
default stream for it. So whatever we cannot move onto it, such as the constructor's work or another
library's, stays in order, and costs only overlap.
"""

import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from hotdesk.worker import _gpu, _handoffs


class _Thread(threading.local):
    index = 0
    torch_stream: int | None = None  # The stream that torch was last given on this thread.
    cupy_stream: int | None = None


_thread = _Thread()
_lock = threading.Lock()
_streams: dict[int, int | None] = {}  # By consumer index. None until there is a CUDA context.


def index() -> int:
    return _thread.index


def set_index(consumer: int) -> None:
    """Assigns this thread to a consumer, and to its CUDA stream in torch and CuPy, if started."""
    _thread.index = consumer
    cuda, cupy = _gpu.torch_cuda(), sys.modules.get("cupy")
    if not (cuda or cupy) or not (stream := _stream_of(consumer)):
        return
    if cuda and _thread.torch_stream != stream:
        cuda.set_stream(cuda.ExternalStream(stream))
        _thread.torch_stream = stream
    # Another thread may be halfway through importing CuPy.
    if _thread.cupy_stream != stream and hasattr(getattr(cupy, "cuda", None), "ExternalStream"):
        sys.modules["cupy"].cuda.ExternalStream(stream).use()
        _thread.cupy_stream = stream


def enable_stream(consumer: int) -> None:
    """Gives a consumer its own CUDA stream.

    Call it after every constructor, so that what they share is made on the default stream.
    """
    _streams[consumer] = None
    os.register_at_fork(after_in_child=_streams.clear)  # A child can make no CUDA call.
    set_index(consumer)


def _stream_of(consumer: int) -> int | None:
    if consumer in _streams and not _streams[consumer]:
        with _lock:
            _streams[consumer] = _streams[consumer] or _gpu.create_stream()
    return _streams.get(consumer)


def propagate_to_threads() -> None:
    """From now on, work that is handed to another thread inherits the consumer index."""
    _handoffs.wrap_threads(bind)
    _handoffs.wrap_pools(bind)
    _handoffs.wrap_anyio(bind)


def bind(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function that runs `function` for the current consumer, and on its stream."""
    consumer = _thread.index

    def call(*args: Any, **kwargs: Any) -> Any:
        set_index(consumer)
        return function(*args, **kwargs)

    return call
