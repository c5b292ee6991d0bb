"""Which replica the calling thread works for, where `replicas_per_process` puts several in one.

Those replicas are the process's consumers, indexed from 0. Each has a thread that runs its event
loop. Any other thread works for the consumer that started it, and a pool's thread for the consumer
whose call it is running. With one consumer, none of this is set up.
"""

import threading
from collections.abc import Callable
from typing import Any

from hotdesk.worker import _cuda_streams, _handoffs


class _Thread(threading.local):
    index = 0


_thread = _Thread()


def index() -> int:
    return _thread.index


def set_index(consumer: int) -> None:
    _thread.index = consumer
    _cuda_streams.use(consumer)


def propagate_to_threads() -> None:
    """From now on, work that is handed to another thread inherits the consumer index."""
    _handoffs.wrap_threads(_for_this_consumer)
    _handoffs.wrap_pools(_for_this_consumer)
    _handoffs.wrap_anyio(_for_this_consumer)


def _for_this_consumer(function: Callable[..., Any]) -> Callable[..., Any]:
    consumer = _thread.index

    def call(*args: Any, **kwargs: Any) -> Any:
        set_index(consumer)
        return function(*args, **kwargs)

    return call
