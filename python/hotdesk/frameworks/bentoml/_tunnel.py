"""A call to a dependency is an HTTP request to its app, carried inside one of our calls.

So it meets the same validation, middleware, context and error replies as under BentoML.
"""

import asyncio
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

from hotdesk.frameworks.bentoml._private import PICKLE
from hotdesk.worker import calls, errors, requests
from hotdesk.worker.adapter import Message, Scope, Service


class Request(NamedTuple):
    method: str
    path: str
    query: bytes = b""
    body: bytes = b""


class Head(NamedTuple):
    status: int
    headers: dict[bytes, bytes]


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
        messages: asyncio.Queue[Message | Exception] = asyncio.Queue(1)
        task = asyncio.create_task(self._serve(request, messages))
        self._unfinished.add(task)
        task.add_done_callback(self._unfinished.discard)
        is_whole = False
        try:
            while not is_whole:
                if isinstance(message := await messages.get(), Exception):
                    raise message
                if message["type"] == "http.response.start":
                    yield Head(message["status"], dict(message["headers"]))
                    continue
                is_whole = not message.get("more_body")
                if message.get("body"):
                    yield message["body"]
        finally:
            if not is_whole:
                task.cancel()

    async def _serve(self, request: Request, messages: "asyncio.Queue[Any]") -> None:
        unread: list[Message] = [{"type": "http.request", "body": request.body}]
        is_answered = False

        async def receive() -> Message:
            return unread.pop() if unread else await asyncio.Future()

        async def send(message: Message) -> None:
            nonlocal is_answered
            await messages.put(message)
            is_answered = message["type"] == "http.response.body" and not message.get("more_body")

        try:
            await self._service.app(self._scope_of(request), receive, send)
            if not is_answered:
                raise errors.UserError("the service ended before its response did")
        except Exception as error:
            if is_answered:
                errors.report(requests.current_id() or "-", error)
            else:
                await messages.put(error)

    def _scope_of(self, request: Request) -> Scope:
        exchange = requests.current.get()
        tracing = [each for each in exchange.headers if b"trace" in each[0]] if exchange else []
        return {
            "type": "http",
            "asgi": {"version": "3.0", "spec_version": "2.4"},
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
