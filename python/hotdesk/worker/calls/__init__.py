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
from hotdesk.spec.adapter import Route as Route
from hotdesk.worker import requests
from hotdesk.worker._native import Request
from hotdesk.worker.calls import serialization
from hotdesk.worker.calls._connection import Connection, Piece
from hotdesk.worker.calls._connection_pool import ConnectionPool

UNREAD_BYTES_MAX = 1 << 20  # Beyond this, a stream waits for its reader.

_VARIABLE = "_HOTDESK_CONTROL"
_TRACE_HEADERS = b"traceparent", b"tracestate"
_HEADER_VALUE = re.compile(rb"[ -~]{1,1024}")


class CallError(HotdeskError):
    """The base class of a call's errors."""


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
    """Returns the control socket of the server that calls go to, or a bare name if it has none."""
    return os.environ.get(_VARIABLE)


def point_at(path: str) -> None:
    """Sends later calls, and those of child processes, to the server with this control socket."""
    os.environ[_VARIABLE] = path
    _get_pool().point_at(path)


def start(route: Route, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Call":
    call = Call(route)
    call.send(args, kwargs)
    return call


def find(app: str, deployment: str = "") -> str:
    """Returns the name of that deployment, or of the app's first. Raises `Refused` if none."""
    try:
        with contextlib.closing(Connection(control_path() or "", _get_pool().files)) as connection:
            answer = connection.ask(
                f"GET /{_quote(app)}/{_quote(deployment)} HTTP/1.1\r\nhost:\r\n\r\n".encode()
            )
    except OSError as error:
        raise _unreachable(error) from None
    if answer.status != 200:
        raise _error_of(answer)
    return str(answer.body, "utf-8")


async def finish() -> None:
    """Waits for calls that nothing awaits, since this process's exit would cancel them."""
    while _pools:
        sent = (call for call in _pools[0].listeners() if isinstance(call, Call))
        if (unanswered := next((call for call in sent if call._is_left_to_run()), None)) is None:
            return
        await unanswered._suspend()


def break_deadlock(message: dict[str, Any]) -> None:
    """Fails a request's awaited calls to a deployment. See src/core/deadlocks.h."""
    request_id, app, deployment = message["request"], message["app"], message["deployment"]
    with _get_pool().lock:
        made = [call for each in _unfinished if each.id == request_id for call in _unfinished[each]]
    for call in made:
        if call._callbacks and call.route.app == app and call.route.deployment in (deployment, ""):
            call.fail(Refused(503, message["reason"]))


@dataclass(slots=True)
class _Value(Piece):
    """A result from a callee in this process, which is not serialized."""

    value: Any = None


class Call:
    """A call to a deployment. Await it, ask for its `result`, or iterate over it if it streams.

    It belongs to the request in which it was made, even if it is sent later.
    """

    def __init__(self, route: Route) -> None:
        self.route = route
        self.is_done = False  # A stream is done once all its items have arrived.
        self._pool = _get_pool()
        self._request = requests.current.get()
        self._head = _head_of(route) + _inherited_headers(self._request)
        self._pieces: deque[Piece] = deque()
        self._unread_bytes = 0
        self.error: BaseException | None = None  # Raised after the last piece.
        self._callbacks: list[Callable[[], None]] = []
        self._uses_reader_thread = False
        self._was_awaited = False
        with self._pool.lock:
            self._ensure_reader(asyncio._get_running_loop())
            if self._request:
                _unfinished.setdefault(self._request, set()).add(self)

    @property
    def request_id(self) -> str:
        """The calling request's X-Request-ID. Empty outside a request: the core then makes one."""
        return self._request.request_id if self._request else ""

    def send(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Sends the call, once, with a copy of the arguments. An error here also fails the call."""
        try:
            arguments = self._pool.store_arguments(
                *serialization.pack((vars(self.route), args, kwargs))
            )
        except BaseException as error:
            self.fail(error)
            raise
        with self._pool.lock:
            if not self.is_done:
                self._pool.send(self, self._head, arguments)
            elif not isinstance(arguments, bytes):
                arguments.close()
        self._pool.run_deferred()

    def fail(self, error: BaseException) -> None:
        """Ends the call with this error, unless it has already ended."""
        with self._pool.lock:
            if not self.is_done:
                self._end(error)
                self._pool.cancel(self)
        self._pool.run_deferred()

    def deliver(self, values: list[Any], *, has_ended: bool) -> None:
        """Adds the result, or a stream's items, for a subclass whose callee is in this process."""
        with self._pool.lock:
            if not self.is_done:
                pieces: list[Piece] = [_Value(serialization.RETURNED, b"", value=v) for v in values]
                self._on_pieces(pieces, has_ended)
        self._pool.run_deferred()

    def cancel(self) -> None:
        """Cancels the call. Safe in a destructor, which may run while the pool's lock is held."""
        if self._pool.is_locked_here():
            self._pool.defer([self.cancel])
        else:
            self.fail(Cancelled("the call was cancelled"))

    def when_done(self, callback: Callable[[], None], *, is_blocking: bool = False) -> None:
        """Runs `callback` when the call ends, on any thread. It must not raise or block.

        Set `is_blocking` if the calling thread will block until then.
        """
        with self._pool.lock:
            if not self.is_done:
                self._ensure_reader(None if is_blocking else asyncio._get_running_loop())
                self._callbacks.append(callback)
                return
        callback()

    # ---- Called by the pool ----

    def _on_pieces(self, pieces: list[Piece], has_ended: bool) -> None:
        self._pieces += pieces
        if has_ended:
            return self._end(None)
        self._unread_bytes += sum(len(piece.body) for piece in pieces)
        if self._unread_bytes > UNREAD_BYTES_MAX:
            self._pool.set_reading(self, is_reading=False)
        self._run_callbacks()

    def _on_error(self, error: OSError) -> None:
        self._end(_unreachable(error))

    def _end(self, error: BaseException | None) -> None:
        if self.is_done:
            return
        if isinstance(error, Cancelled):
            self._pieces.clear()
        self.error = error
        self.is_done = True
        if self._uses_reader_thread:
            self._pool.release_reader_thread()
        if self._request:
            unfinished = _unfinished[self._request]
            unfinished.remove(self)
            if not unfinished:
                del _unfinished[self._request]
        self._run_callbacks()

    def _run_callbacks(self) -> None:
        self._pool.defer(self._callbacks)
        self._callbacks = []

    # ---- Waiting ----

    def _ensure_reader(self, loop: asyncio.AbstractEventLoop | None) -> None:
        if not self._uses_reader_thread and not self._pool.read_on_loop(loop):
            self._uses_reader_thread = True
            self._pool.retain_reader_thread()

    def _must_wait(
        self, loop: asyncio.AbstractEventLoop | None, callback: Callable[[], None]
    ) -> bool:
        with self._pool.lock:
            if self.is_done or self._pieces:
                return False
            self._ensure_reader(loop)
            self._callbacks.append(callback)
            self._was_awaited = True
            return True

    def _is_left_to_run(self) -> bool:
        """Whether nothing has waited for the call, or its request has stopped waiting.

        Any other call is part of its waiter's work, which may be a loop that polls for ever.
        """
        is_given_up = self._request is not None and not self._callbacks
        return not self.route.is_stream and (is_given_up or not self._was_awaited)

    def _block(self, timeout_s: float | None) -> None:
        if self._pool.is_calling_back():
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
        callback = functools.partial(_resume, future)
        if self._must_wait(loop, callback):
            try:
                yield from future
            except asyncio.CancelledError:
                self.forget(callback)
                raise

    def forget(self, callback: Callable[[], None]) -> None:
        """Undoes `when_done`."""
        with self._pool.lock, contextlib.suppress(ValueError):
            self._callbacks.remove(callback)

    def result(self, timeout_s: float | None = None) -> Any:
        """Returns a new copy of the result each time. After a TimeoutError the call goes on."""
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
        with self._pool.lock:
            if not self._pieces:
                return None
            piece = self._pieces.popleft()
            was_full = self._unread_bytes > UNREAD_BYTES_MAX
            self._unread_bytes -= len(piece.body)
            if was_full and self._unread_bytes <= UNREAD_BYTES_MAX:
                self._pool.set_reading(self, is_reading=True)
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
        with contextlib.suppress(RuntimeError):  # The loop has been closed.
            loop.call_soon_threadsafe(_resume, future)
    elif not future.done():
        future.set_result(None)


def _value_of(piece: Piece) -> Any:
    if piece.status != serialization.RETURNED:
        raise _error_of(piece)
    return piece.value if isinstance(piece, _Value) else serialization.unpack(piece.body)


def _error_of(piece: Piece) -> CallError:
    if piece.is_from_core:
        return Refused(piece.status, str(piece.body, "utf-8", "replace"))
    traceback, forms = serialization.unpack(piece.body)
    return RemoteError(serialization.unpack_exception(forms), traceback)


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

_pools: list[ConnectionPool] = []
_unfinished: dict[Request, set[Call]] = {}  # By the request that made them.


def _get_pool() -> ConnectionPool:
    if not _pools:  # If threads race here, they all use the first pool.
        _pools.append(ConnectionPool(control_path() or ""))
    return _pools[0]


def _cancel_calls_of(request: Request) -> None:
    for call in list(_unfinished.get(request, ())):
        call.cancel()


def _reset_after_fork() -> None:
    while _pools:
        _pools.pop().abandon()
    _unfinished.clear()


requests.cancellation_listeners.append(_cancel_calls_of)
os.register_at_fork(after_in_child=_reset_after_fork)
