"""Running a task for many requests at once: batches on the model's thread, the rest on the loop."""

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
from hotdesk.frameworks.huggingface.common import _decode, _encode, _routes
from hotdesk.frameworks.huggingface.common._media import BadRequest
from hotdesk.frameworks.huggingface.pipelines import _files, _limits, _streaming
from hotdesk.frameworks.huggingface.pipelines.task import Call, Parameters, Task, Work, length_of
from hotdesk.spec.adapter import AsgiApp, Service
from hotdesk.worker.batching import batcher

_QUICK_BODY_BYTES = 64 << 10  # A larger one is decoded off the loop.
# A small file can decode to a large one. So few are decoded at once, and none while this much is.
_DECODERS, _DECODED_BYTES_MAX = 4, 512 << 20
_CLIENTS = "hf_hub/", "@huggingface/inference"


@dataclass(slots=True)
class _Row:
    value: Any
    parameters: Parameters
    run_alone: Callable[[], Any] | None  # None: it may share a batch.
    is_wanted: bool = True


class _Abandoned(BaseException):
    """Every client of the running batch has left. Nothing may take this for the model's failure."""


def slots_for(rows_max: int) -> int:
    """Twice a batch, so that there is a choice of lengths to make it from."""
    return 1 if rows_max == 1 else 2 * rows_max


@asynccontextmanager
async def serve(task: Task, *, name: str, rows_max: int) -> AsyncIterator[Service]:
    with ThreadPoolExecutor(1, thread_name_prefix="model") as thread:
        yield Service(app=_routes.Endpoint(_Predictor(task, thread, name, rows_max)))


class _Predictor:
    def __init__(self, task: Task, thread: Executor, name: str, rows_max: int) -> None:
        from hotdesk.frameworks.huggingface.pipelines._checking import Checked

        self._task, self._thread = task, thread
        self._checked = Checked(task) if rows_max > 1 else None
        self._has_said_off = False
        self._running: list[_Row] = []
        self._is_abandoned = False
        # A generation calls one of these for each token, and diffusion for each step.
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
            accepted = _encode.accepted_types(request.headers.getlist("accept"))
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
        data = _decode.decode(request, body, task=None)
        work = self._task.plan(Call.of(data, is_from_client=any(x in agent for x in _CLIENTS)))
        if not 0 < (count := len(work.rows)) <= _limits.ROWS_MAX:
            raise BadRequest(f"there are {count} inputs. Send from 1 to {_limits.ROWS_MAX}")
        if max(map(length_of, [*work.rows, work.parameters])) > _limits.CHARACTERS_MAX:
            raise BadRequest(f"an input may have {_limits.CHARACTERS_MAX} characters. Shorten it")
        return work

    async def _answer(self, work: Work, accepted: list[str]) -> AsgiApp:
        if work.is_stream:
            return _streaming.Events(self._task, work, self._run_alone)
        return _encode.encode(work.finish(await self._submit(work)), accepted)

    def _run_alone(self, function: Callable[[], None]) -> Awaitable[None]:
        return self._submit_row(_Row(None, {}, function), group=None)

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
            self._note_leavers()
            raise

    def _may_batch(self) -> bool:
        """Says why not, once."""
        because = self._checked and self._checked.off_because
        if because and not self._has_said_off:
            self._has_said_off = True
            errors.warn(f"the model runs one input at a time, because {because}")
            self._batcher.report_off(because)
        return bool(self._checked) and not because

    async def _run(self, batch: list[_Row]) -> list[Any]:
        self._running = batch
        self._note_leavers()
        try:
            loop, compute = asyncio.get_running_loop(), functools.partial(self._compute, batch)
            return await loop.run_in_executor(self._thread, batcher.contained, compute)
        finally:
            self._running = []
            self._may_batch()

    def _note_leavers(self) -> None:
        self._is_abandoned = not any(row.is_wanted for row in self._running)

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
        if self._is_abandoned:
            raise _Abandoned
