"""A replica's event loop, created as late as possible, since a process with one cannot fork."""

import asyncio
import gc
import sys
import weakref
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import uvloop

from hotdesk.base.errors import Unshareable
from hotdesk.worker import consumers

_T = TypeVar("_T")

_loops: dict[int, asyncio.AbstractEventLoop] = {}  # By consumer index.


def get() -> asyncio.AbstractEventLoop:
    loop = _loops.get(consumers.index())
    if loop is None or loop.is_closed():
        # nest_asyncio, which lets a handler call asyncio.run(), can patch only asyncio's own loop.
        is_nested = "nest_asyncio" in sys.modules
        loop = asyncio.SelectorEventLoop() if is_nested else uvloop.new_event_loop()
        _loops[consumers.index()] = loop
    return loop


def is_replica_loop(loop: asyncio.AbstractEventLoop) -> bool:
    """Whether the loop is a replica's, and so runs for as long as the process."""
    return loop in _loops.values()


def run_before_fork(constructor: Coroutine[Any, Any, _T]) -> _T:
    """Runs a constructor on a temporary loop. Raises `Unshareable` if it still needs that loop."""
    loop: Any = asyncio.SelectorEventLoop()  # Unlike uvloop's, it shows what it has pending.
    result: _T = loop.run_until_complete(constructor)
    if asyncio.all_tasks(loop):
        raise Unshareable("left an asyncio task running")
    loop.run_until_complete(loop.shutdown_default_executor())
    if loop._signal_handlers or not all(timer.cancelled() for timer in loop._scheduled):
        raise Unshareable("left a callback with the event loop")
    loop.close()
    kept = weakref.ref(loop)
    del loop
    gc.collect()
    if kept():
        raise Unshareable("kept the event loop")
    return result


@contextmanager
def lent_to_imports() -> Iterator[None]:
    """Makes asyncio's `get_event_loop` and `create_task` use the serving loop during imports."""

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
