"""Wraps BentoML's Starlette app, in place of uvicorn and of BentoML's slower middleware."""

import functools
import random
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from starlette.responses import JSONResponse

from hotdesk.frameworks.bentoml.common import _private
from hotdesk.frameworks.bentoml.common._metrics import Traffic
from hotdesk.spec.adapter import AsgiApp, Message, Receive, Scope, Send, Service
from hotdesk.worker.replica import old_starlette
from hotdesk.worker.replica.lifespan import lifespan
from hotdesk.worker.replica.proxy_headers import behind_proxy

_PICKLE_REFUSAL = [{"error": f"{_private.PICKLE} is not allowed in main server"}]


@asynccontextmanager
async def serve(
    app: Any, service: Any, traffic: Traffic | None, *, route_prefix: str, is_public: bool
) -> AsyncIterator[Service]:
    _private.drop_own_middleware(app, service)
    async with lifespan(app) as state:
        inner = old_starlette.accommodate(app, route_prefix)
        inner = behind_proxy(functools.partial(_refuse_pickles, inner)) if is_public else inner
        yield Service(
            app=_observed(inner, traffic),
            state=state,
            takes_websockets=True,
            runs_on_after_disconnect=True,
        )


async def _refuse_pickles(app: AsgiApp, scope: Scope, receive: Receive, send: Send) -> None:
    """Answers 415 to a pickled body. Older BentoML would load it; the newest stores a task's."""
    for name, value in scope["headers"]:
        if name == b"content-type" and b"+pickle" in value and scope["type"] == "http":
            return await JSONResponse(_PICKLE_REFUSAL, 415)(scope, receive, send)
    await app(scope, receive, send)


def _observed(app: AsgiApp, traffic: Traffic | None) -> AsgiApp:
    generator = random.Random()  # The user may have seeded the global generator.

    async def observe(scope: Scope, receive: Receive, send: Send) -> None:
        _private.set_request_id(generator.getrandbits(64))
        endpoint = scope["path"].removeprefix(scope["root_path"]) or "/"
        if not traffic or scope["type"] != "http" or endpoint == "/metrics":
            return await app(scope, receive, send)
        status = 500

        def record_status(message: Message) -> Any:
            nonlocal status
            status = message.get("status", status)
            return send(message)

        began = traffic.begin(endpoint)
        try:
            await app(scope, receive, record_status)
        finally:
            traffic.end(endpoint, status, began)

    return observe
