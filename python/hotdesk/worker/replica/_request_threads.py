"""Propagates the current request to work that it hands to another thread.

asyncio.to_thread and anyio copy the context by themselves. A pool and a plain thread do not.
"""

from collections.abc import Callable
from typing import Any

from hotdesk.worker import _handoffs, requests


def propagate() -> None:
    _handoffs.wrap_threads(_for_this_request, when=requests.served)
    _handoffs.wrap_pools(_for_this_request)


def _for_this_request(function: Callable[..., Any]) -> Callable[..., Any]:
    request = requests.served()

    def call(*args: Any, **kwargs: Any) -> Any:
        requests.thread.request = request
        try:
            return function(*args, **kwargs)
        finally:
            requests.thread.request = None

    return call
