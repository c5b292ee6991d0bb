"""Running a task for many requests at once: batches on the model's thread, the rest on the loop."""

import asyncio
import json
from collections.abc import AsyncIterator, Hashable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Any

from starlette.requests import Request

from hotdesk.frameworks.huggingface import _decode, _encode, _routes
from hotdesk.frameworks.huggingface._media import BadRequest
from hotdesk.frameworks.huggingface.pipelines import _streaming
from hotdesk.frameworks.huggingface.pipelines._checking import Checked, length_of
from hotdesk.frameworks.huggingface.pipelines.task import ROWS_MAX, Call, Parameters, Task, Work
from hotdesk.worker import errors
from hotdesk.worker.adapter import AsgiApp, Service
from hotdesk.worker.batching import Batcher

_QUICK_BODY_BYTES = 64 << 10  # A larger one is decoded off the loop.
_MISMATCH = "an input got another answer in a batch than alone"
_CLIENTS = "hf_hub/", "@huggingface/inference"

Row = tuple[Any, Parameters]


def slots_for(rows_max: int) -> int:
    """Twice a batch, so that there is a choice of lengths to make it from."""
    return 1 if rows_max == 1 else 2 * rows_max


@asynccontextmanager
async def serve(task: Task, *, name: str, rows_max: int) -> AsyncIterator[Service]:
    with ThreadPoolExecutor(1, thread_name_prefix="model") as thread:
        yield Service(app=_routes.Endpoint(_Predictor(task, thread, name, rows_max)))


class _Predictor:
    def __init__(self, task: Task, thread: Executor, name: str, rows_max: int) -> None:
        self._task, self._thread = task, thread
        self._checked = Checked(task)
        self._batcher: Batcher[Row, Any] = Batcher(
            self._run, name=name, rows_max=rows_max, isolates_failures=True
        )

    async def __call__(self, request: Request, body: bytes) -> AsgiApp:
        try:
            accepted = _encode.accepted_types(request.headers.getlist("accept"))
            if self._task.takes_media or len(body) > _QUICK_BODY_BYTES:
                work = await asyncio.to_thread(self._plan, request, body)
            else:
                work = self._plan(request, body)
            if work.is_stream:
                return _streaming.Events(self._task, self._thread, work)
            return _encode.encode(work.finish(await self._submit(work)), accepted)
        except Exception as error:
            return _routes.failure(error)

    def _plan(self, request: Request, body: bytes) -> Work:
        agent = request.headers.get("user-agent", "")
        data = _decode.decode(request, body, task=None)
        work = self._task.plan(Call.of(data, is_from_client=any(x in agent for x in _CLIENTS)))
        if not 0 < len(work.rows) <= ROWS_MAX:
            raise BadRequest(f"there are {len(work.rows)} inputs. Send from 1 to {ROWS_MAX}")
        return work

    async def _submit(self, work: Work) -> list[Any]:
        is_alone = work.is_alone or self._checked.has_failed
        shared = json.dumps(work.parameters, sort_keys=True) if not is_alone else None

        def submit(row: Any) -> Any:
            group: Hashable = shared or object()
            return self._batcher.submit((row, work.parameters), group=group, length=length_of(row))

        if len(work.rows) == 1:
            return [await submit(work.rows[0])]
        waits = [asyncio.ensure_future(submit(row)) for row in work.rows]
        try:
            return await asyncio.gather(*waits)
        finally:
            for wait in waits:
                wait.cancel()

    async def _run(self, batch: list[Row]) -> list[Any]:
        had_failed = self._checked.has_failed
        results = await asyncio.get_running_loop().run_in_executor(
            self._thread, self._checked.run, [row for row, _ in batch], batch[0][1]
        )
        if self._checked.has_failed and not had_failed:
            errors.warn(f"the model runs one input at a time from now on, since {_MISMATCH}")
            self._batcher.say_off(_MISMATCH)
        return results
