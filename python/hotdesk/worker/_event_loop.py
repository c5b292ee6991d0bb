"""A replica's event loop. It is made as late as can be, since a process with one cannot fork."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

import uvloop

_loop: asyncio.AbstractEventLoop | None = None


def get() -> asyncio.AbstractEventLoop:
    global _loop
    if _loop is None or _loop.is_closed():
        _loop = uvloop.new_event_loop()
    return _loop


@contextmanager
def lent_to_imports() -> Iterator[None]:
    """A module that keeps `asyncio.get_event_loop()` expects the loop that will serve it."""
    original = asyncio.get_event_loop

    def get_event_loop() -> asyncio.AbstractEventLoop:
        return asyncio._get_running_loop() or get()

    asyncio.get_event_loop = get_event_loop
    try:
        yield
    finally:
        if asyncio.get_event_loop is get_event_loop:
            asyncio.get_event_loop = original
