"""Calling a constructed handler, one call at a time."""

import asyncio
import contextvars
import os
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from hotdesk.frameworks.huggingface.common import _decode, _encode, _routes
from hotdesk.spec.adapter import Service
from hotdesk.worker.batching import auto_batch

Handler = Callable[[dict[str, Any]], object]


@asynccontextmanager
async def serve(handler: Handler) -> AsyncIterator[Service]:
    task = os.environ.get("HF_TASK")

    def answer(request: Request, body: bytes) -> Response:
        """Runs on the handler's thread, as decoding and encoding an image can take long too."""
        try:
            accepted = _encode.accepted_types(request.headers.getlist("accept"))
            return _encode.encode(handler(_decode.decode(request, body, task=task)), accepted)
        except BaseException as error:  # Even SystemExit ends only this call.
            return _routes.failure(error)

    async def predict(request: Request, body: bytes) -> Response:
        if auto_batch.is_on():
            return await auto_batch.call(lambda: answer(request, body), owner=handler)
        context = contextvars.copy_context()  # Carries the request's id to the thread.
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(thread, context.run, answer, request, body)

    with ThreadPoolExecutor(1, thread_name_prefix="handler") as thread:
        yield Service(app=_routes.Endpoint(predict), runs_on_after_disconnect=True)
