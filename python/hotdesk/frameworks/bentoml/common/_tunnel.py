"""A call to a dependency is an HTTP request to its app, carried inside one of our calls.

So it meets the same validation, middleware, context and error replies as under BentoML.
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


class _Wire:
    """One request's ASGI channels. As under uvicorn, the app runs on after its caller has left."""

    def __init__(self, body: bytes) -> None:
        self.messages: asyncio.Queue[Message | BaseException] = asyncio.Queue(1)
        self.is_answered = False
        self._unread: list[Message] = [{"type": "http.request", "body": body}]
        self._closed = asyncio.Event()

    @property
    def is_closed(self) -> bool:
        return self._closed.is_set()

    def hang_up(self) -> None:
        self._closed.set()
        if self.messages.full():  # A sender may be waiting for room.
            self.messages.get_nowait()

    async def receive(self) -> Message:
        if self._unread:
            return self._unread.pop()
        await self._closed.wait()
        return {"type": "http.disconnect"}

    async def send(self, message: Message) -> None:
        if self.is_closed:
            return await asyncio.sleep(0)  # A stream that never waits must still hear of it.
        await self.messages.put(message)
        self.is_answered = message["type"] == "http.response.body" and not message.get("more_body")


async def see_through(task: "asyncio.Task[None]") -> None:
    """Waits for it even if this task is cancelled, so that the call keeps its slot meanwhile."""
    while not task.done():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.wait([task])
    task.result()


class Exit:
    """The callee's end. A stream's items are a `Head` and chunks; other calls get both at once."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._unfinished: set[asyncio.Task[None]] = set()  # Background work outlasts its reply.

    async def __aenter__(self) -> "Exit":
        return self

    async def __aexit__(self, *_: Any) -> None:
        await asyncio.gather(*self._unfinished, return_exceptions=True)

    async def answer(self, route: calls.Route, request: Request) -> Any:
        pieces = self._run(request)
        if route.is_stream:
            return pieces
        head, *chunks = [piece async for piece in pieces]
        return head, b"".join(chunks)

    async def _run(self, request: Request) -> AsyncIterator[Any]:
        wire = _Wire(request.body)
        task = asyncio.create_task(self._serve(request, wire))
        self._unfinished.add(task)
        task.add_done_callback(self._unfinished.discard)
        is_whole = False
        try:
            while not is_whole:
                if isinstance(message := await wire.messages.get(), BaseException):
                    raise message
                if message["type"] == "http.response.start":
                    yield Head(message["status"], dict(message["headers"]))
                    continue
                is_whole = not message.get("more_body")
                if message.get("body"):
                    yield message["body"]
        except asyncio.CancelledError:  # It has timed out. A caller that leaves cancels nothing.
            task.cancel()
            raise
        finally:
            if not is_whole:
                wire.hang_up()
                await see_through(task)

    async def _serve(self, request: Request, wire: _Wire) -> None:
        try:
            await self._service.app(self._scope_of(request), wire.receive, wire.send)
            if not wire.is_answered and not wire.is_closed:
                raise errors.UserError("the service ended before its response did")
        except BaseException as error:
            if not wire.is_answered and not wire.is_closed:
                await wire.messages.put(error)
            elif not isinstance(error, asyncio.CancelledError):
                errors.report(requests.current_id() or "-", error)

    def _scope_of(self, request: Request) -> Scope:
        exchange = requests.current.get()
        tracing = [each for each in exchange.headers if b"trace" in each[0]] if exchange else []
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
