"""Counts the threads that are working for each request.

Cancelling a task does not stop the thread that it was waiting for. Were its slot freed then, a
client that keeps timing out could pile up calls on a model that allows one.
"""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

from hotdesk.base import errors
from hotdesk.base.import_hooks import replacing
from hotdesk.worker import _handoffs, _thread_pools, requests
from hotdesk.worker._native import Request

_lock = threading.Lock()
_waiters: dict[Request, asyncio.Future[None]] = {}


def watch_loop(loop: asyncio.AbstractEventLoop) -> None:
    """Counts the threads of `run_in_executor` and `asyncio.to_thread`."""
    original = loop.run_in_executor

    @replacing(loop, "run_in_executor")
    def run_in_executor(executor: Executor | None, func: Callable[..., Any], *args: Any) -> Any:
        if executor is None or isinstance(executor, ThreadPoolExecutor):
            func = _counted(func)
        return original(executor, func, *args)


def convert_stop_iteration() -> None:
    """Turns a pool call's StopIteration into RuntimeError, or its awaiter would wait for ever."""
    futures: Any = asyncio.futures
    original = futures._convert_future_exc

    @replacing(futures, "_convert_future_exc")
    def convert(error: BaseException) -> Any:
        if not isinstance(error, StopIteration):
            return original(error)
        converted = RuntimeError("a function that ran in a pool raised StopIteration")
        converted.__cause__ = error
        return converted


def watch_anyio() -> None:
    """Counts the threads of Starlette's and FastAPI's `def` routes."""
    _handoffs.wrap_anyio(_counted)


async def wait_for(request: Request) -> None:
    """Waits until no thread is working for the request. Cancellation does not end the wait."""
    with _lock:
        if not request.threads:
            return
        waiter = _waiters[request] = asyncio.get_running_loop().create_future()
    while not waiter.done():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.shield(waiter)


def enter(request: Request) -> None:
    """Keeps the request's slot until `leave`, for work that cancelling does not stop."""
    with _lock:
        request.threads += 1


def leave(request: Request) -> None:
    with _lock:
        request.threads -= 1
        waiter = None if request.threads else _waiters.pop(request, None)
    if waiter:
        waiter.get_loop().call_soon_threadsafe(waiter.set_result, None)


def _counted(function: Callable[..., Any]) -> Callable[..., Any]:
    request = requests.current.get()

    def call(*args: Any) -> Any:
        if request is None:  # No slot to keep, as when running a batch of several requests.
            _thread_pools.resize_for_thread()
            return function(*args)
        enter(request)
        try:
            _thread_pools.resize_for_thread()
            return function(*args)
        except Exception as error:
            if request in _waiters:  # Its task was cancelled, so log the error here.
                errors.report(request.request_id, error)
            raise
        finally:
            leave(request)

    return call
