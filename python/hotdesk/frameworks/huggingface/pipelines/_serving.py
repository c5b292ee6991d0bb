"""Serves a task: batches run on the model's thread, and everything else on the event loop."""

import asyncio
import functools
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from starlette.requests import Request

from hotdesk.base import errors
from hotdesk.frameworks.huggingface.common import _codec, _routes
from hotdesk.frameworks.huggingface.common._codec import BadRequest
from hotdesk.frameworks.huggingface.pipelines import _files, _limits
from hotdesk.frameworks.huggingface.pipelines.task import Call, Parameters, Task, Work, length_of
from hotdesk.spec.adapter import AsgiApp, Receive, Scope, Send, Service
from hotdesk.worker.batching import batcher

_QUICK_BODY_BYTES = 64 << 10  # A larger body is decoded in a thread.
# Limits on concurrent decodes and on decoded bytes held: a small upload can decode to a large one.
_DECODERS, _DECODED_BYTES_MAX = 4, 512 << 20
_CLIENTS = "hf_hub/", "@huggingface/inference"  # The User-Agents of InferenceClient.
_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


@dataclass(slots=True)
class _Row:
    value: Any
    parameters: Parameters
    run_alone: Callable[[], Any] | None  # None if the row may join a batch.
    is_wanted: bool = True


class _Abandoned(BaseException):
    """Stops a batch whose clients have all left. No `except Exception` may catch it."""


@asynccontextmanager
async def serve(task: Task, *, name: str, rows_max: int) -> AsyncIterator[Service]:
    with ThreadPoolExecutor(1, thread_name_prefix="model") as thread:
        predict = _Predictor(task, thread, name, rows_max)
        yield Service(app=functools.partial(_routes.respond, predict))


class _Predictor:
    def __init__(self, task: Task, thread: Executor, name: str, rows_max: int) -> None:
        from hotdesk.frameworks.huggingface.pipelines._checking import Checked

        self._task, self._thread = task, thread
        self._checked = Checked(task) if rows_max > 1 else None
        self._has_logged_off = False
        self._running: list[_Row] = []
        # Hook the modules that run at each token or diffusion step, to stop if all clients left.
        for module in {task.network, *task.models()}:
            module.register_forward_pre_hook(self._stop_if_abandoned)
        self._decoders = asyncio.Semaphore(_DECODERS)
        self._decoded_bytes = 0
        self._has_freed = asyncio.Event()
        self._batcher: batcher.Batcher[_Row, Any] = batcher.Batcher(
            self._run, name=name, rows_max=rows_max, isolates_failures=True
        )

    async def __call__(self, request: Request, body: bytes) -> AsgiApp:
        try:
            accepted = _codec.accepted_types(request)
            if self._task.takes_media or len(body) > _QUICK_BODY_BYTES:
                async with self._planned_off_loop(request, body) as work:
                    return await self._answer(work, accepted)
            return await self._answer(self._plan(request, body), accepted)
        except Exception as error:
            return _routes.failure(error)

    @asynccontextmanager
    async def _planned_off_loop(self, request: Request, body: bytes) -> AsyncIterator[Work]:
        async with self._decoders:
            while self._decoded_bytes > _DECODED_BYTES_MAX:
                self._has_freed.clear()
                await self._has_freed.wait()
            work = await asyncio.to_thread(self._plan, request, body)
        size_bytes = _files.bytes_in(work.rows)
        self._decoded_bytes += size_bytes
        try:
            yield work
        finally:
            self._decoded_bytes -= size_bytes
            self._has_freed.set()

    def _plan(self, request: Request, body: bytes) -> Work:
        agent = request.headers.get("user-agent", "")
        data = _codec.decode(request, body, task=None)
        if not isinstance(parameters := data.get("parameters") or {}, dict):
            raise BadRequest('"parameters" must be an object, as in {"top_k": 2}')
        if "inputs" not in data:
            raise BadRequest('the body needs an "inputs" key, as in {"inputs": "some text"}')
        parameters.pop("batch_size", None)
        _limits.check(parameters)
        is_from_client = any(name in agent for name in _CLIENTS)
        work = self._task.plan(Call(data["inputs"], parameters, data, is_from_client))
        if not 0 < (count := len(work.rows)) <= _limits.ROWS_MAX:
            raise BadRequest(f"there are {count} inputs. Send from 1 to {_limits.ROWS_MAX}")
        if max(map(length_of, [*work.rows, work.parameters])) > _limits.CHARACTERS_MAX:
            raise BadRequest(f"an input may have {_limits.CHARACTERS_MAX} characters. Shorten it")
        return work

    async def _answer(self, work: Work, accepted: list[str]) -> AsgiApp:
        if work.is_stream:
            return functools.partial(self._stream, work)
        return _codec.encode(work.finish(await self._submit(work)), accepted)

    async def _stream(self, work: Work, scope: Scope, receive: Receive, send: Send) -> None:
        """Sends server-sent events. The reply waits for the first, so an error can be a 400."""
        loop = asyncio.get_running_loop()
        events: asyncio.Queue[bytes | BaseException | None] = asyncio.Queue()

        def emit(event: object) -> None:
            loop.call_soon_threadsafe(events.put_nowait, _codec.to_json(event))

        def end(_: object) -> None:
            if not producing.cancelled() and (error := producing.exception()):
                events.put_nowait(error)
            events.put_nowait(None)

        produce = functools.partial(self._task.stream, work.rows[0], work.parameters, emit)
        producing = asyncio.ensure_future(self._submit_row(_Row(None, {}, produce), group=None))
        producing.add_done_callback(end)
        try:
            if isinstance(event := await events.get(), BaseException):
                return await _routes.failure(event)(scope, receive, send)
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            while event is not None:
                data = _routes.failure(event).body if isinstance(event, BaseException) else event
                line = b"data:%s\n\n" % data
                await send({"type": "http.response.body", "body": line, "more_body": True})
                event = await events.get()
            await send({"type": "http.response.body"})
        finally:
            producing.cancel()

    async def _submit(self, work: Work) -> list[Any]:
        is_alone = work.is_alone or not self._may_batch()
        group = None if is_alone else json.dumps(work.parameters, sort_keys=True)

        def submit(value: Any) -> Awaitable[Any]:
            alone = functools.partial(self._task.run_alone, value, work.parameters)
            return self._submit_row(
                _Row(value, work.parameters, alone if is_alone else None), group
            )

        if len(work.rows) == 1:
            return [await submit(work.rows[0])]
        waits = [asyncio.ensure_future(submit(row)) for row in work.rows]
        try:
            return await asyncio.gather(*waits)
        finally:
            for wait in waits:
                wait.cancel()

    async def _submit_row(self, row: _Row, group: str | None) -> Any:
        try:
            return await self._batcher.submit(
                row, group=group, length=length_of(row.value), is_alone=bool(row.run_alone)
            )
        except asyncio.CancelledError:
            row.is_wanted = False
            raise

    def _may_batch(self) -> bool:
        """Whether rows may be batched. Logs the reason the first time that they may not."""
        because = self._checked and self._checked.off_because
        if because and not self._has_logged_off:
            self._has_logged_off = True
            errors.warn(f"the model runs one input at a time, because {because}")
            self._batcher.report_off(because)
        return bool(self._checked) and not because

    async def _run(self, batch: list[_Row]) -> list[Any]:
        self._running = batch
        try:
            loop, compute = asyncio.get_running_loop(), functools.partial(self._compute, batch)
            return await loop.run_in_executor(self._thread, batcher.contained, compute)
        finally:
            self._running = []
            self._may_batch()

    # ---- On the model's thread ----

    def _compute(self, batch: list[_Row]) -> list[Any]:
        try:
            if run_alone := batch[0].run_alone:
                return [run_alone()]
            assert self._checked
            return self._checked.run([row.value for row in batch], batch[0].parameters)
        except _Abandoned:
            return [None] * len(batch)

    def _stop_if_abandoned(self, _module: Any, _arguments: Any) -> None:
        if not any(row.is_wanted for row in self._running):
            raise _Abandoned
