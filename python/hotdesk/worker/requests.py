"""Which request the calling code is serving."""

import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hotdesk.worker._native import Request

current: "ContextVar[Request | None]" = ContextVar("hotdesk.request", default=None)

# Each hears of every request that no one waits for any more, on its replica's event loop.
cancellation_listeners: "list[Callable[[Request], None]]" = []


class CancellationError(Exception):
    """Something that the code waited for was cancelled. That is no news if its request was too."""


class _Thread(threading.local):
    helps: "Request | None" = None  # See _request_threads.


thread = _Thread()


def served() -> "Request | None":
    """A thread that outlives the request which started it serves none from then on."""
    return current.get() or (thread.helps if thread.helps and thread.helps.task else None)


def current_header(name: bytes) -> bytes | None:
    """The first value of that header, whose name is in lower case."""
    if request := served():
        for found, value in request.headers:
            if found == name:
                return value
    return None


def current_id() -> str | None:
    """Its X-Request-ID; None outside a request."""
    request = served()
    return None if request is None else request.request_id
