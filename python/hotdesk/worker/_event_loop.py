"""A replica's event loop. It is made as late as can be, since a process with one cannot fork."""

import asyncio
import sys
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from typing import Any

import uvloop

from hotdesk.worker import members

_loops: dict[int, asyncio.AbstractEventLoop] = {}  # By member.


def get() -> asyncio.AbstractEventLoop:
    loop = _loops.get(members.index())
    if loop is None or loop.is_closed():
        # nest_asyncio, which lets a handler call asyncio.run(), can patch only asyncio's own loop.
        is_nested = "nest_asyncio" in sys.modules
        loop = asyncio.SelectorEventLoop() if is_nested else uvloop.new_event_loop()
        _loops[members.index()] = loop
    return loop


@contextmanager
def lent_to_imports() -> Iterator[None]:
    """A module that keeps the event loop, or starts a task, expects the loop that will serve it."""

    def get_event_loop() -> asyncio.AbstractEventLoop:
        return asyncio._get_running_loop() or get()

    def create_task(coro: Coroutine[Any, Any, Any], **options: Any) -> asyncio.Task[Any]:
        return get_event_loop().create_task(coro, **options)

    lent = {"get_event_loop": get_event_loop, "create_task": create_task}
    originals = {name: getattr(asyncio, name) for name in lent}
    vars(asyncio).update(lent)
    try:
        yield
    finally:
        for name, original in originals.items():
            if getattr(asyncio, name) is lent[name]:
                setattr(asyncio, name, original)
