"""Which replica the calling thread works for, where `replicas_per_process` puts several in one.

The replicas of a process are its members, numbered from 0. Each has a thread that runs its event
loop. Any other thread works for the member that started it, and a pool's thread for the member
whose call it is running. In a process with one member none of this is set up, and costs nothing.
"""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from hotdesk.worker import _streams
from hotdesk.worker.import_hooks import after_import


class _Thread(threading.local):
    index = 0


_thread = _Thread()


def index() -> int:
    return _thread.index


def work_for(member: int) -> None:
    _thread.index = member
    _streams.follow(member)


def follow_threads() -> None:
    """From now on, work that is handed to another thread takes its member along."""
    start = threading.Thread.start
    submit: Callable[..., Any] = ThreadPoolExecutor.submit

    @functools.wraps(start)
    def start_for_member(thread: threading.Thread) -> None:
        thread.run = _for_this_member(thread.run)  # type: ignore[method-assign]
        start(thread)

    @functools.wraps(submit)
    def submit_for_member(pool: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return submit(pool, _for_this_member(function), *args, **kwargs)

    threading.Thread.start = start_for_member  # type: ignore[method-assign, assignment]
    ThreadPoolExecutor.submit = submit_for_member  # type: ignore[method-assign]
    after_import("anyio.to_thread", _follow_anyio)


def _follow_anyio(to_thread: Any) -> None:
    original = to_thread.run_sync

    @functools.wraps(original)
    def run_sync(func: Callable[..., Any], *args: Any, **options: Any) -> Any:
        return original(_for_this_member(func), *args, **options)

    to_thread.run_sync = run_sync


def _for_this_member(function: Callable[..., Any]) -> Callable[..., Any]:
    member = _thread.index

    def call(*args: Any, **kwargs: Any) -> Any:
        work_for(member)
        return function(*args, **kwargs)

    return call
