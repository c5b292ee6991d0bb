"""Runs a call to a dependency as an HTTP request to the dependency's ASGI app.

The call then gets the same validation, middleware, context and error replies as under BentoML.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

from hotdesk.base import errors
from hotdesk.frameworks.bentoml.common._private import PICKLE
from hotdesk.spec.adapter import Message, Scope, Service
from hotdesk.worker import calls, requests


class Request(NamedTuple):
    method: str
    path: str
    query: bytes = b""
    body: bytes = b""


class Head(NamedTuple):
    status: int
    headers: dict[bytes, bytes]


class _Channels:
    """A request's `receive` and `send`. As under uvicorn, the app runs on if the caller leaves."""

    def __init__(self, body: bytes) -> None:
        self.messages: asyncio.Queue[Message | BaseException] = asyncio.Queue(1)
        self.needs_reply = True  # Until the reply is complete, or the caller has left.
        self._unread: list[Message] = [{"type": "http.request", "body": body}]
        self._closed = asyncio.Event()

    def disconnect(self) -> None:
        self._closed.set()
        self.needs_reply = False
        if self.messages.full():  # Drop the queued message, to unblock a waiting `send`.
            self.messages.get_nowait()

    async def receive(self) -> Message:
        if self._unread:
            return self._unread.pop()
        await self._closed.wait()
        return {"type": "http.disconnect"}

    async def send(self, message: Message) -> None:
        if self._closed.is_set():
            return await asyncio.sleep(0)  # Yield, so a busy stream sees the disconnect.
        await self.messages.put(message)
        if message["type"] == "http.response.body" and not message.get("more_body"):
            self.needs_reply = False


async def wait_uncancelled(task: "asyncio.Task[None]") -> None:
    """Waits for a task even if the waiter is cancelled, so that the call keeps its slot."""
    while not task.done():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.wait([task])
    task.result()


class Callee:
    """Answers calls. A stream yields a `Head` and then chunks; other calls return (head, body)."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._unfinished: set[asyncio.Task[None]] = set()  # App tasks, which may outlive replies.

    async def aclose(self) -> None:
        await asyncio.gather(*self._unfinished, return_exceptions=True)

    async def answer(self, route: calls.Route, request: Request) -> Any:
        pieces = self._run(request)
        if route.is_stream:
            return pieces
        head, *chunks = [piece async for piece in pieces]
        return head, b"".join(chunks)

    async def _run(self, request: Request) -> AsyncIterator[Any]:
        channels = _Channels(request.body)
        task = asyncio.create_task(self._serve(request, channels))
        self._unfinished.add(task)
        task.add_done_callback(self._unfinished.discard)
        is_complete = False
        try:
            while not is_complete:
                if isinstance(message := await channels.messages.get(), BaseException):
                    raise message
                if message["type"] == "http.response.start":
                    yield Head(message["status"], dict(message["headers"]))
                    continue
                is_complete = not message.get("more_body")
                if message.get("body"):
                    yield message["body"]
        except asyncio.CancelledError:  # The call timed out. A caller's disconnect never cancels.
            task.cancel()
            raise
        finally:
            if not is_complete:
                channels.disconnect()
                await wait_uncancelled(task)

    async def _serve(self, request: Request, channels: _Channels) -> None:
        try:
            await self._service.app(self._scope_of(request), channels.receive, channels.send)
            if channels.needs_reply:
                raise errors.UserError("the service ended before its response did")
        except BaseException as error:
            if channels.needs_reply:
                await channels.messages.put(error)
            elif not isinstance(error, asyncio.CancelledError):
                errors.report(requests.current_id() or "-", error)

    def _scope_of(self, request: Request) -> Scope:
        current = requests.current.get()
        tracing = [each for each in current.headers if b"trace" in each[0]] if current else []
        return {
            "type": "http",
            "asgi": {"version": "3.0", "spec_version": "2.3"},
            "http_version": "1.1",
            "scheme": "http",
            "method": request.method,
            "root_path": "",
            "path": request.path,
            "raw_path": request.path.encode(),
            "query_string": request.query,
            "headers": [(b"host", b"localhost"), (b"content-type", PICKLE.encode()), *tracing],
            "client": None,
            "server": None,
            "state": dict(self._service.state or {}),
        }
