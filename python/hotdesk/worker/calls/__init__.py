"""Calls to a deployment, through the core's queues: from a constructor, a request or a script.

Everything here works on any thread, with or without an event loop. A call goes at once and runs to
its end whether or not anyone waits for it. Cancelling a task that awaits it does not cancel it, but
cancelling the request that made it does.
"""

import asyncio
import contextlib
import functools
import os
import re
import threading
import types
from collections import deque
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from hotdesk.base.errors import HotdeskError
from hotdesk.spec.adapter import Route
from hotdesk.worker import requests
from hotdesk.worker._native import Request
from hotdesk.worker.calls import _call_wire, serialization
from hotdesk.worker.calls._connection import Line, Piece
from hotdesk.worker.calls._connection_pool import ConnectionPool

__all__ = [
    "Call",
    "CallError",
    "Cancelled",
    "Refused",
    "RemoteError",
    "Route",
    "break_deadlock",
    "control_path",
    "find",
    "finish",
    "point_at",
    "start",
]

UNREAD_BYTES_MAX = 1 << 20  # Beyond this, a stream waits for its reader.

_VARIABLE = "_HOTDESK_CONTROL"
_TRACE_HEADERS = b"traceparent", b"tracestate"
_HEADER_VALUE = re.compile(rb"[ -~]{1,1024}")


class CallError(HotdeskError):
    """The root of the ways in which a call fails."""


class RemoteError(CallError):
    """The callee raised `original`, which is None if this process cannot rebuild it."""

    def __init__(self, original: BaseException | None, traceback: str) -> None:
        super().__init__(original, traceback)
        self.original, self.traceback = original, traceback

    def __str__(self) -> str:
        return self.traceback


class Refused(CallError):
    """404: no such callee. 408: timed out. 502: its replica died. 503: it cannot take the call."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(status, text)
        self.status, self.text = status, text

    def __str__(self) -> str:
        return self.text


class Cancelled(CallError, requests.CancellationError):
    pass


def control_path() -> str | None:
    """The control socket of the server that calls go to. A bare name if it could not make one."""
    return os.environ.get(_VARIABLE)


def point_at(path: str) -> None:
    """Sends later calls, and those of child processes, to the server with this control socket."""
    os.environ[_VARIABLE] = path
    board = _switchboard()
    with board.lock:
        board.point_at(path)


def start(route: Route, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Call":
    call = Call(route)
    call.send(args, kwargs)
    return call


def find(app: str, deployment: str = "") -> str:
    """The name of that deployment, or of the app's first. Raises `Refused` if there is none."""
    try:
        with contextlib.closing(Line(control_path() or "", _switchboard().spares)) as line:
            answer = line.ask(
                f"GET /{_quote(app)}/{_quote(deployment)} HTTP/1.1\r\nhost:\r\n\r\n".encode()
            )
    except OSError as error:
        raise _unreachable(error) from None
    if answer.status != 200:
        raise _error_of(answer)
    return str(answer.body, "utf-8")


async def finish() -> None:
    """Waits for the calls that were left to run, since this process's exit would cancel them."""
    while _boards:
        sent = (call for call in _boards[0].listeners() if isinstance(call, Call))
        if (unanswered := next((call for call in sent if call._is_left_to_run()), None)) is None:
            return
        await unanswered._suspend()


def break_deadlock(order: dict[str, Any]) -> None:
    """Fails a request's awaited calls to a deployment. See src/core/deadlocks.h."""
    request, app, deployment = order["request"], order["app"], order["deployment"]
    with _switchboard().lock:
        made = [call for each in _unfinished if each.id == request for call in _unfinished[each]]
    for call in made:
        if call._wakers and call.route.app == app and call.route.deployment in (deployment, ""):
            call.fail(Refused(503, order["reason"]))


@dataclass(slots=True)
class _Value(Piece):
    """From a callee in this process."""

    value: Any = None


class Call:
    """Await it or ask for its `result`; or, if it is a stream, iterate over it.

    It belongs to the request in which it was made, even if it is sent later.
    """

    def __init__(self, route: Route) -> None:
        self.route = route
        self.is_done = False  # For a stream: all of it has arrived.
        self._board = _switchboard()
        self._request = requests.current.get()
        self._head = _head_of(route) + _inherited_headers(self._request)
        self._pieces: deque[Piece] = deque()
        self._unread_bytes = 0
        self.error: BaseException | None = None  # It follows the pieces.
        self._wakers: list[Callable[[], None]] = []
        self._is_neglected = False
        self._was_awaited = False
        with self._board.lock:
            self._see_to_reading(asyncio._get_running_loop())
            if self._request:
                _unfinished.setdefault(self._request, set()).add(self)

    @property
    def request_id(self) -> str:
        """Empty outside a request, where the core makes one up."""
        return self._request.request_id if self._request else ""

    def send(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Once. The arguments are copied before it returns. What it raises, the call raises too."""
        try:
            arguments = self._board.wrap(*serialization.pack((vars(self.route), args, kwargs)))
        except BaseException as error:
            self.fail(error)
            raise
        with self._board.lock:
            if not self.is_done:
                self._board.send(self, self._head, arguments)
            elif not isinstance(arguments, bytes):
                arguments.close()
        self._board.run_deferred()

    def fail(self, error: BaseException) -> None:
        """Ends it with this error, unless it has ended."""
        with self._board.lock:
            if not self.is_done:
                self._end(error)
                self._board.hang_up(self)
        self._board.run_deferred()

    def deliver(self, values: list[Any], *, has_ended: bool) -> None:
        """For a subclass whose callee is in this process: the result, or items of the stream."""
        with self._board.lock:
            if not self.is_done:
                self._hear([_Value(_call_wire.RETURNED, b"", value=v) for v in values], has_ended)
        self._board.run_deferred()

    def cancel(self) -> None:
        """Safe in a destructor, which may run in the middle of anything."""
        if self._board.is_locked_here():
            self._board.defer([self.cancel])
        else:
            self.fail(Cancelled("the call was cancelled"))

    def when_done(self, callback: Callable[[], None], *, is_blocking: bool = False) -> None:
        """It runs on any thread, and must not raise or block. Say if this thread will block."""
        with self._board.lock:
            if not self.is_done:
                self._see_to_reading(None if is_blocking else asyncio._get_running_loop())
                self._wakers.append(callback)
                return
        callback()

    # ---- From the switchboard ----

    def _hear(self, pieces: list[Piece], has_ended: bool) -> None:
        self._pieces += pieces
        if has_ended:
            return self._end(None)
        self._unread_bytes += sum(len(piece.body) for piece in pieces)
        if self._unread_bytes > UNREAD_BYTES_MAX:
            self._board.pace(self, is_reading=False)
        self._wake()

    def _lose(self, error: OSError) -> None:
        self._end(_unreachable(error))

    def _end(self, error: BaseException | None) -> None:
        if self.is_done:
            return
        if isinstance(error, Cancelled):
            self._pieces.clear()
        self.error = error
        self.is_done = True
        if self._is_neglected:
            self._board.remove_neglected()
        if self._request:
            siblings = _unfinished[self._request]
            siblings.remove(self)
            if not siblings:
                del _unfinished[self._request]
        self._wake()

    def _wake(self) -> None:
        self._board.defer(self._wakers)
        self._wakers = []

    # ---- Waiting ----

    def _see_to_reading(self, loop: asyncio.AbstractEventLoop | None) -> None:
        if not self._is_neglected and not self._board.enlist(loop):
            self._is_neglected = True
            self._board.add_neglected()

    def _must_wait(self, loop: asyncio.AbstractEventLoop | None, wake: Callable[[], None]) -> bool:
        with self._board.lock:
            if self.is_done or self._pieces:
                return False
            self._see_to_reading(loop)
            self._wakers.append(wake)
            self._was_awaited = True
            return True

    def _is_left_to_run(self) -> bool:
        """No one has waited for it, or a request has stopped waiting.

        Any other is part of its waiter's work, which may be a loop that polls for ever.
        """
        is_given_up = self._request is not None and not self._wakers
        return not self.route.is_stream and (is_given_up or not self._was_awaited)

    def _block(self, timeout_s: float | None) -> None:
        if self._board.is_calling_back():
            raise RuntimeError(
                "a call that takes another's result cannot also wait for a result that is nested "
                "in its arguments. Pass each as an argument of its own"
            )
        gate = threading.Lock()
        gate.acquire()
        limit_s = -1 if timeout_s is None else min(max(timeout_s, 0), threading.TIMEOUT_MAX)
        if self._must_wait(None, gate.release) and not gate.acquire(timeout=limit_s):
            self.forget(gate.release)
            raise TimeoutError(f"{self.route.deployment} did not answer within {timeout_s} s")

    @types.coroutine
    def _suspend(self) -> Generator[Any, None, None]:
        loop = asyncio.get_running_loop()
        future = loop.create_future()
        wake = functools.partial(_resume, future)
        if self._must_wait(loop, wake):
            try:
                yield from future
            except asyncio.CancelledError:
                self.forget(wake)
                raise

    def forget(self, wake: Callable[[], None]) -> None:
        """Undoes `when_done`."""
        with self._board.lock, contextlib.suppress(ValueError):
            self._wakers.remove(wake)

    def result(self, timeout_s: float | None = None) -> Any:
        """A new copy each time. After a TimeoutError the call goes on."""
        if not self.is_done:
            self._block(timeout_s)
        if self.error is not None:
            raise self.error
        return _value_of(self._pieces[0])

    def __await__(self) -> Generator[Any, None, Any]:
        yield from self._suspend()
        return self.result()

    # ---- Streams ----

    def _take(self) -> Piece | None:
        with self._board.lock:
            if not self._pieces:
                return None
            piece = self._pieces.popleft()
            was_full = self._unread_bytes > UNREAD_BYTES_MAX
            self._unread_bytes -= len(piece.body)
            if was_full and self._unread_bytes <= UNREAD_BYTES_MAX:
                self._board.pace(self, is_reading=True)
            return piece

    def __iter__(self) -> "Call":
        return self

    def __next__(self) -> Any:
        while not self.is_done or self._pieces:
            if piece := self._take():
                return _value_of(piece)
            self._block(None)
        raise self.error or StopIteration

    def __aiter__(self) -> "Call":
        return self

    async def __anext__(self) -> Any:
        while not self.is_done or self._pieces:
            if piece := self._take():
                return _value_of(piece)
            await self._suspend()
        raise self.error or StopAsyncIteration


def _resume(future: "asyncio.Future[None]") -> None:
    loop = future.get_loop()
    if loop is not asyncio._get_running_loop():
        with contextlib.suppress(RuntimeError):  # It has been closed.
            loop.call_soon_threadsafe(_resume, future)
    elif not future.done():
        future.set_result(None)


def _value_of(piece: Piece) -> Any:
    if piece.status != _call_wire.RETURNED:
        raise _error_of(piece)
    return piece.value if isinstance(piece, _Value) else serialization.unpack(piece.body)


def _error_of(piece: Piece) -> CallError:
    if piece.is_from_core:
        return Refused(piece.status, str(piece.body, "utf-8", "replace"))
    return RemoteError(*_call_wire.unpack_error(piece.body))


def _unreachable(error: OSError) -> Refused:
    if isinstance(error, ConnectionRefusedError | BrokenPipeError):
        return Refused(503, "No hotdesk server is running for this process to call.")
    if isinstance(error, ConnectionResetError):
        return Refused(502, "The reply was cut short. The server's log says why.")
    return Refused(503, f"The call cannot be made: {error}.")


def _quote(text: str) -> str:
    return quote(text, safe="", errors="backslashreplace")


@functools.lru_cache(maxsize=1024)
def _head_of(route: Route) -> bytes:
    target = "/".join(map(_quote, (route.app, route.deployment, route.method)))
    head = f"POST /{target} HTTP/1.1\r\nhost:\r\n"
    if route.path != "/":
        head += f"lane: {_quote(route.path)}\r\n"
    if route.affinity:
        head += f"affinity: {_quote(route.affinity)}\r\n"
    return head.encode()


def _inherited_headers(request: Request | None) -> bytes:
    if request is None:
        return b""
    lines = b"x-request-id: %b\r\nparent: %d\r\n" % (request.request_id.encode(), request.id)
    for name, value in request.headers:
        if name in _TRACE_HEADERS and _HEADER_VALUE.fullmatch(value):
            lines += b"%b: %b\r\n" % (name, value)
    return lines


# ---- The process's own state ----

_boards: list[ConnectionPool] = []
_unfinished: dict[Request, set[Call]] = {}  # By the request that made them.


def _switchboard() -> ConnectionPool:
    if not _boards:  # If threads race here, all use the first one's.
        _boards.append(ConnectionPool(control_path() or ""))
    return _boards[0]


def _cancel_calls_of(request: Request) -> None:
    for call in list(_unfinished.get(request, ())):
        call.cancel()


def _start_afresh() -> None:
    while _boards:
        _boards.pop().abandon()
    _unfinished.clear()


requests.cancellation_listeners.append(_cancel_calls_of)
os.register_at_fork(after_in_child=_start_afresh)
