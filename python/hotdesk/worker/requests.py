"""Which request the calling code is serving."""

import threading
from collections.abc import Callable
from contextvars import ContextVar

from hotdesk.worker._native import Request

current: ContextVar[Request | None] = ContextVar("hotdesk.request", default=None)

# Called with each request that is cancelled, on its consumer's event loop.
cancellation_listeners: list[Callable[[Request], None]] = []


class CancellationError(Exception):
    """Something that the code waited for was cancelled. Not logged if the request was too."""


class _Thread(threading.local):
    request: Request | None = None  # The request that handed work to this thread.


thread = _Thread()


def served() -> Request | None:
    """Returns the current request. A thread that outlives its request serves none."""
    return current.get() or (thread.request if thread.request and thread.request.task else None)


def current_header(name: bytes) -> bytes | None:
    """Returns the first value of a header of the current request. `name` is in lower case."""
    if request := served():
        for found, value in request.headers:
            if found == name:
                return value
    return None


def current_id() -> str | None:
    """Returns the current X-Request-ID, or None outside a request."""
    request = served()
    return None if request is None else request.request_id
