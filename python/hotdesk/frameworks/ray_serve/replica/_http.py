"""HTTP for a deployment with no `@serve.ingress`: a Starlette request in, any value out."""

from collections.abc import AsyncIterator, Awaitable, Callable
from types import AsyncGeneratorType, GeneratorType
from typing import Any

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response, StreamingResponse

from hotdesk.frameworks.ray_serve.api import _errors
from hotdesk.frameworks.ray_serve.replica import _json
from hotdesk.spec.adapter import AsgiApp, Receive, Scope, Send

_TEXT = b"content-type", b"text/plain; charset=utf-8"
_BYTES = b"content-type", b"text/plain"
_JSON = b"content-type", b"application/json"

_BINARY = bytes, bytearray, memoryview
_GENERATORS = GeneratorType, AsyncGeneratorType


async def answer_unavailable(request: Request, error: Any) -> Response:
    return PlainTextResponse(error.message, 503)


def plain_app(handler: Callable[[Request], Awaitable[Any]]) -> AsgiApp:
    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive, send)
        try:
            result = await handler(request)
        except _errors.UNAVAILABLE as error:
            result = await answer_unavailable(request, error)
        if isinstance(result, Response):
            return await result(scope, receive, send)
        if isinstance(result, str):
            kind, body = _TEXT, result.encode()
        elif isinstance(result, _BINARY):
            kind, body = _BYTES, bytes(result)
        elif result is None:
            kind, body = _BYTES, b""
        elif isinstance(result, _GENERATORS):
            stream = StreamingResponse(_chunks(result), media_type="text/plain")
            return await stream(scope, receive, send)
        else:
            kind, body = _JSON, _json.encode(result)
        headers = [kind, (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    return app


async def _chunks(generator: Any) -> AsyncIterator[bytes]:
    """Encodes a generator's items. A sync generator runs on the event loop, like its handler."""
    if isinstance(generator, GeneratorType):
        for item in generator:
            yield _chunk(item)
    else:
        async for item in generator:
            yield _chunk(item)


def _chunk(item: Any) -> bytes:
    if isinstance(item, str):
        return item.encode()
    return bytes(item) if isinstance(item, _BINARY) else _json.encode(item) + b"\n"
