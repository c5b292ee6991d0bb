"""The routes of an endpoint, as an ASGI app around a constructed handler."""

import asyncio
import contextvars
import json
import os
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Any

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from hotdesk.frameworks.huggingface import _decode, _encode
from hotdesk.frameworks.huggingface._media import BadRequest
from hotdesk.worker import errors, requests, spec
from hotdesk.worker.adapter import Receive, Scope, Send, Service

Handler = Callable[[dict[str, Any]], object]

# The container redirects a path with a trailing slash, and clients follow, so those are in use.
_PREDICT_PATHS = ["/", "/predict", "/predict/"]
_HEALTH_PATHS = ["/", "/health", "/health/"]

# Handlers are not written to be thread-safe. The first lane keeps a 404 from waiting for one.
LANES = [spec.Lane(slots=64), spec.Lane(slots=1, paths=_PREDICT_PATHS)]
PROBES = [spec.Probe(path=path, body="Ok") for path in _HEALTH_PATHS]


@asynccontextmanager
async def serve(handler: Handler) -> AsyncIterator[Service]:
    with ThreadPoolExecutor(1, thread_name_prefix="handler") as thread:
        yield Service(app=_Endpoint(handler, thread))


class _Endpoint:
    def __init__(self, handler: Handler, thread: Executor) -> None:
        self._handler = handler
        self._thread = thread
        self._task = os.environ.get("HF_TASK")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"].removeprefix(scope["root_path"]) or "/"
        if scope["method"] == "POST" and path in _PREDICT_PATHS:
            request = Request(scope, receive)
            body = await request.body()
            context = contextvars.copy_context()  # Carries the request's id to the thread.
            response = await asyncio.get_running_loop().run_in_executor(
                self._thread, context.run, self._answer, request, body
            )
        else:
            response = _refuse_route(path)
        await response(scope, receive, send)

    def _answer(self, request: Request, body: bytes) -> Response:
        """Runs on the handler's thread, as decoding and encoding an image can take long too."""
        try:
            accepted = _encode.accepted_types(request.headers.getlist("accept"))
            data = _decode.decode(request, body, task=self._task)
            return _encode.encode(self._handler(data), accepted)
        except BadRequest as error:
            return _failure(error)
        except (Exception, SystemExit) as error:
            errors.report(requests.current_id() or "-", error)
            return _failure(error)


def _failure(error: BaseException) -> Response:
    """Clients of an endpoint expect 400 whoever is at fault."""
    body = json.dumps({"error": str(error)}, separators=(",", ":"))
    return Response(body, 400, media_type="application/json")


def _refuse_route(path: str) -> Response:
    allowed = ["GET", "HEAD"] if path in _HEALTH_PATHS else []
    allowed += ["POST"] if path in _PREDICT_PATHS else []
    if not allowed:
        return PlainTextResponse("Not Found", 404)
    return PlainTextResponse("Method Not Allowed", 405, {"Allow": ", ".join(allowed)})
