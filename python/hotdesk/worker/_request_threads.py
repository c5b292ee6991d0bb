"""Has work that a request hands to another thread take the request's id along.

asyncio.to_thread and anyio copy the context by themselves. A pool and a plain thread do not.
"""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from hotdesk.worker import requests


def follow() -> None:
    start = threading.Thread.start
    submit: Callable[..., Any] = ThreadPoolExecutor.submit

    @functools.wraps(start)
    def start_for_request(thread: threading.Thread) -> None:
        if requests.served():
            thread.run = _for_this_request(thread.run)  # type: ignore[method-assign]
        start(thread)

    @functools.wraps(submit)
    def submit_for_request(pool: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return submit(pool, _for_this_request(function), *args, **kwargs)

    threading.Thread.start = start_for_request  # type: ignore[method-assign, assignment]
    ThreadPoolExecutor.submit = submit_for_request  # type: ignore[method-assign]


def _for_this_request(function: Callable[..., Any]) -> Callable[..., Any]:
    exchange = requests.served()

    def call(*args: Any, **kwargs: Any) -> Any:
        requests.thread.helps = exchange
        try:
            return function(*args, **kwargs)
        finally:
            requests.thread.helps = None

    return call
