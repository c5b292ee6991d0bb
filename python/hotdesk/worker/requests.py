"""Which request the calling code is serving."""

from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hotdesk.worker._native import Exchange

current: "ContextVar[Exchange | None]" = ContextVar("hotdesk.request", default=None)


def current_id() -> str | None:
    """Its X-Request-ID; None outside a request."""
    exchange = current.get()
    return None if exchange is None else exchange.request_id
