"""Handles SIGTERM and SIGINT: either drains the replica. Also tells the app when it is stopping.

Apps learn that uvicorn is stopping in four ways, and each works here: by a handler that their
start-up installed, by `should_exit` on the object behind the handler, by a patch of
`uvicorn.Server.handle_exit`, and, after the shutdown code, by a handler from their import.

Only the main thread may call these functions.
"""

import asyncio
import contextlib
import os
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Any

from hotdesk.base import errors
from hotdesk.worker import _control

_SIGNALS = signal.SIGTERM, signal.SIGINT


class _Server:
    """Stands in for `uvicorn.Server`, with the attributes that libraries use."""

    def __init__(self) -> None:
        self.should_exit = self.force_exit = False
        self._captured_signals: list[int] = []
        self.loop: asyncio.AbstractEventLoop | None = None  # Set once the replica serves.
        self.was_signalled = False

    def handle_exit(self, *_: object) -> None:
        """Asks for a drain: a service manager may signal every process, even a busy replica."""
        self.was_signalled = True
        if self.loop and not self.should_exit:
            self.loop.call_soon_threadsafe(_ask_for_drain)


_server = _Server()
_from_import: dict[int, Any] = {}  # The app's own handlers, by signal number.
_from_start_up: dict[int, Any] = {}


def catch() -> None:
    """Installs our handler. Call it before the constructor, which may chain its own to ours."""
    _take_over(_from_import)
    os.register_at_fork(after_in_child=_restore_defaults)


def on_serving() -> None:
    """Replaces the app's signal handlers, which now run only once the core agrees to the stop."""
    _take_over(_from_start_up)
    _server.loop = asyncio.get_running_loop()
    if _server.was_signalled:
        _ask_for_drain()


def announce_stop() -> None:
    """Tells the app that it is stopping, as uvicorn would before its shutdown code."""
    if _server.should_exit:
        return
    _server.should_exit = True
    with _ignoring_exit_and_errors():
        if uvicorn := sys.modules.get("uvicorn.server"):
            uvicorn.Server.handle_exit(_server, signal.SIGTERM, None)
        elif sse := sys.modules.get("sse_starlette.sse"):
            with contextlib.suppress(NameError):  # Old versions go on to call uvicorn's.
                sse.AppStatus.handle_exit()
    _take_over(_from_start_up)  # A request may have installed a signal handler.
    _deliver(_from_start_up)


def run_import_handler() -> None:
    _deliver(_from_import)


def _ask_for_drain() -> None:
    _control.send("replace_me", why="got SIGTERM or SIGINT")


def _take_over(handlers: dict[int, Any]) -> None:
    """Installs our handler, and saves the app's in `handlers`."""
    for number in _SIGNALS:
        theirs = signal.signal(number, _server.handle_exit)
        if callable(theirs) and theirs not in (_server.handle_exit, signal.default_int_handler):
            handlers[number] = theirs


def _deliver(handlers: dict[int, Callable[..., Any]]) -> None:
    """Raises one real signal, since only that reaches a callback of `loop.add_signal_handler`."""
    if number := next((each for each in _SIGNALS if each in handlers), None):
        signal.signal(number, handlers[number])
        with _ignoring_exit_and_errors():
            signal.raise_signal(number)
        signal.signal(number, _server.handle_exit)


@contextlib.contextmanager
def _ignoring_exit_and_errors() -> Iterator[None]:
    try:
        yield
    except (SystemExit, KeyboardInterrupt):  # The exit comes once the work is done.
        pass
    except Exception as error:
        errors.warn(f"the app's signal handler failed: {errors.explain(error)}")


def _restore_defaults() -> None:
    """Restores default signal handling in the user's forks, so that SIGTERM and SIGINT end them."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if signal.getsignal(signal.SIGINT) == _server.handle_exit:
        signal.signal(signal.SIGINT, signal.default_int_handler)
