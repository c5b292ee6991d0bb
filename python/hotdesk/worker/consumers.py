"""Which replica the calling thread works for, where `replicas_per_process` puts several in one.

The replicas of a process are its members, numbered from 0. Each has a thread that runs its event
loop. Any other thread works for the member that started it, and a pool's thread for the member
whose call it is running. In a process with one member none of this is set up, and costs nothing.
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


def work_for(member: int) -> None:
    _thread.index = member
    _cuda_streams.follow(member)


def follow_threads() -> None:
    """From now on, work that is handed to another thread takes its member along."""
    _handoffs.wrap_threads(_for_this_member)
    _handoffs.wrap_pools(_for_this_member)
    _handoffs.wrap_anyio(_for_this_member)


def _for_this_member(function: Callable[..., Any]) -> Callable[..., Any]:
    member = _thread.index

    def call(*args: Any, **kwargs: Any) -> Any:
        work_for(member)
        return function(*args, **kwargs)

    return call
