"""A task's stream, as server-sent events."""

import asyncio
from collections.abc import Awaitable, Callable

import orjson

from hotdesk.frameworks.huggingface.common import _routes
from hotdesk.frameworks.huggingface.pipelines.task import Task, Work
from hotdesk.spec.adapter import Receive, Scope, Send

_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


class Events:
    """The reply starts with the first event, so that a bad request still gets its status.

    `run_alone` calls a function on the model's thread, in its turn. Cancelling that stops it.
    """

    def __init__(
        self, task: Task, work: Work, run_alone: Callable[[Callable[[], None]], Awaitable[None]]
    ) -> None:
        self._task, self._work, self._run_alone = task, work, run_alone
        self._loop = asyncio.get_running_loop()
        self._queue: asyncio.Queue[bytes | BaseException | None] = asyncio.Queue()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        producing = asyncio.ensure_future(self._run_alone(self._produce))
        producing.add_done_callback(self._end)
        try:
            event = await self._queue.get()
            if isinstance(event, BaseException):
                await _routes.failure(event)(scope, receive, send)
                return
            await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
            while event is not None:
                data = _routes.failure(event).body if isinstance(event, BaseException) else event
                line = b"data:%s\n\n" % data
                await send({"type": "http.response.body", "body": line, "more_body": True})
                event = await self._queue.get()
            await send({"type": "http.response.body"})
        finally:
            producing.cancel()

    def _produce(self) -> None:
        self._task.stream(self._work.rows[0], self._work.parameters, self._emit)

    def _emit(self, event: object) -> None:
        self._loop.call_soon_threadsafe(
            self._queue.put_nowait, orjson.dumps(event, str, orjson.OPT_SERIALIZE_NUMPY)
        )

    def _end(self, producing: asyncio.Future[None]) -> None:
        if not producing.cancelled() and (error := producing.exception()):
            self._queue.put_nowait(error)
        self._queue.put_nowait(None)
