"""A task's stream, as server-sent events."""

import asyncio
import contextlib
import threading
from collections.abc import Awaitable, Callable

from hotdesk.frameworks.huggingface import _json, _routes
from hotdesk.frameworks.huggingface.pipelines.task import Task, Work
from hotdesk.worker.adapter import Receive, Scope, Send

_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


class _Left(Exception):
    """The client has gone."""


class Events:
    """The reply starts with the first event, so that a bad request still gets its status.

    `run_alone` calls a function on the model's thread, in its turn.
    """

    def __init__(
        self, task: Task, work: Work, run_alone: Callable[[Callable[[], None]], Awaitable[None]]
    ) -> None:
        self._task, self._work, self._run_alone = task, work, run_alone
        self._loop = asyncio.get_running_loop()
        self._queue: asyncio.Queue[bytes | Exception | None] = asyncio.Queue()
        self._has_left = threading.Event()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        producing = asyncio.ensure_future(self._run_alone(self._produce))
        try:
            event = await self._queue.get()
            if isinstance(event, Exception):
                await _routes.failure(event)(scope, receive, send)
                return
            await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
            while event is not None:
                data = _routes.failure(event).body if isinstance(event, Exception) else event
                line = b"data:%s\n\n" % data
                await send({"type": "http.response.body", "body": line, "more_body": True})
                event = await self._queue.get()
            await send({"type": "http.response.body"})
        finally:
            self._has_left.set()
            producing.cancel()

    def _produce(self) -> None:
        with contextlib.suppress(_Left):
            try:
                self._task.stream(self._work.rows[0], self._work.parameters, self._emit)
            except _Left:
                raise
            except Exception as error:
                self._put(error)
            self._put(None)

    def _emit(self, event: object) -> None:
        self._put(_json.dumps(event, str))

    def _put(self, item: bytes | Exception | None) -> None:
        if self._has_left.is_set():
            raise _Left
        self._loop.call_soon_threadsafe(self._queue.put_nowait, item)
