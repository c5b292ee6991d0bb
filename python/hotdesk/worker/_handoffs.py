"""Hooks each way of handing work to another thread, so that the caller's state can go with it."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from hotdesk.base.import_hooks import after_import, replacing

# Takes a function, on the thread that hands it off, and returns the function to run instead.
Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]


def wrap_threads(wrap: Wrap, *, when: Callable[[], object] = lambda: True) -> None:
    start = threading.Thread.start

    @replacing(threading.Thread, "start")
    def start_wrapped(thread: threading.Thread) -> None:
        if when():
            thread.run = wrap(thread.run)  # type: ignore[method-assign]
        start(thread)


def wrap_pools(wrap: Wrap) -> None:
    submit: Callable[..., Any] = ThreadPoolExecutor.submit

    @replacing(ThreadPoolExecutor, "submit")
    def submit_wrapped(pool: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return submit(pool, wrap(function), *args, **kwargs)


def wrap_anyio(wrap: Wrap) -> None:
    def patch(to_thread: Any) -> None:
        original = to_thread.run_sync

        @replacing(to_thread, "run_sync")
        def run_sync(func: Callable[..., Any], *args: Any, **options: Any) -> Any:
            return original(wrap(func), *args, **options)

    after_import("anyio.to_thread", patch)
