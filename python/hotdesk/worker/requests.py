"""Which request the calling code is serving."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hotdesk.worker._native import Exchange

current: "ContextVar[Exchange | None]" = ContextVar("hotdesk.request", default=None)

# Each hears of every request that no one waits for any more, on its replica's event loop.
cancellation_listeners: "list[Callable[[Exchange], None]]" = []


def current_header(name: bytes) -> bytes | None:
    """The first value of that header, whose name is in lower case."""
    if exchange := current.get():
        for found, value in exchange.headers:
            if found == name:
                return value
    return None


def current_id() -> str | None:
    """Its X-Request-ID; None outside a request."""
    exchange = current.get()
    return None if exchange is None else exchange.request_id
