"""HTTP for a deployment with no ingress: a Starlette request in, any value out."""

from collections.abc import AsyncIterator, Awaitable, Callable
from types import AsyncGeneratorType, GeneratorType
from typing import Any

import starlette
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from hotdesk.frameworks.ray_serve import _json
from hotdesk.worker.adapter import AsgiApp, Receive, Scope, Send

_TEXT = b"content-type", b"text/plain; charset=utf-8"
_BYTES = b"content-type", b"text/plain"
_JSON = b"content-type", b"application/json"

_BINARY = bytes, bytearray, memoryview
_GENERATORS = GeneratorType, AsyncGeneratorType


def plain_app(handler: Callable[[Request], Awaitable[Any]]) -> AsgiApp:
    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        result = await handler(Request(scope, receive, send))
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


def for_this_starlette(app: AsgiApp, route_prefix: str) -> AsgiApp:
    """Before 0.33, Starlette wanted `path` without `root_path`."""
    if not route_prefix or tuple(map(int, starlette.__version__.split(".")[:2])) >= (0, 33):
        return app

    async def stripping_app(scope: Scope, receive: Receive, send: Send) -> None:
        scope["path"] = scope["path"].removeprefix(route_prefix)
        await app(scope, receive, send)

    return stripping_app


async def _chunks(generator: Any) -> AsyncIterator[bytes]:
    """A plain generator runs on the event loop, like the plain function that it came from."""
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
