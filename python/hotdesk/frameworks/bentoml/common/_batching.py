"""Batchable methods: joins callers' arguments along one dimension, and splits the result again."""

import asyncio
import copy
import itertools
import sys
import time
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass
from typing import Any

from bentoml.exceptions import ServiceUnavailable

from hotdesk.frameworks.bentoml.common import _private
from hotdesk.frameworks.bentoml.common._metrics import Traffic
from hotdesk.worker import requests
from hotdesk.worker.batching.batcher import Batcher

Arguments = dict[int | str, Any]  # By position, or by name.
Invoke = Callable[..., Awaitable[Any]]

_PAUSE_MAX_NS = 500_000_000  # A longer gap between batches means that the method was not busy.
_SHED = object()  # Stands for the result of a caller that waited too long, and gets a 503.


@dataclass
class _Part:
    """One caller's rows."""

    arguments: Arguments
    rows: int
    waiting_since_ns: int | None  # None exempts these rows from the limit on waiting.


@dataclass(eq=False)
class BatchedMethod:
    """A method whose callers each pass some rows, and get back the results of those rows.

    A batch that fails is not retried, since the method may have changed its rows.
    """

    invoke: Invoke
    name: str
    rows_max: int
    wait_max_ms: float
    dimensions: tuple[int, int]  # The batch axis of the arguments, and that of the results.
    traffic: Traffic | None

    def __post_init__(self) -> None:
        self._in_dimension, self._out_dimension = self.dimensions
        self._busy_since_ns = self._busy_until_ns = 0  # Spans the latest back-to-back batches.
        self._batcher = Batcher(self._run, name=self.name, rows_max=self.rows_max)

    async def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        arguments: Arguments = {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]
        counts = {_count_rows(value, self._in_dimension) for value in arguments.values()}
        if None in counts or not counts:
            return await self.invoke(*args, **kwargs)
        if len(counts) > 1:
            raise ValueError("All batchable arguments must have the same batch size.")

        rows, group = counts.pop() or 0, self._group_of(arguments)
        if rows <= self.rows_max:
            request = requests.current.get()
            arrived_ns = request.arrived_ns if request else time.monotonic_ns()
            return await self._submit(_Part(arguments, rows, arrived_ns), group)

        # Split a request that exceeds one batch. Its parts wait for each other, so never time out.
        edges = [*range(0, rows, self.rows_max), rows]
        cuts = [_private.cut(value, edges, self._in_dimension) for value in arguments.values()]
        parts = [
            _Part(dict(zip(arguments, values, strict=True)), end - start, None)
            for (start, end), *values in zip(itertools.pairwise(edges), *cuts, strict=True)
        ]
        return await self._submit_split(parts, group)

    async def _submit_split(self, parts: list[_Part], group: Hashable) -> Any:
        async def submit(part: _Part) -> Any:
            result = await self._submit(part, group)
            self._require_rows(result, part.rows)
            return _snapshot(result)

        tasks = [asyncio.ensure_future(submit(part)) for part in parts]
        try:
            return self._join_results(await asyncio.gather(*tasks))
        finally:
            for task in tasks:
                task.cancel()

    async def _submit(self, part: _Part, group: Hashable) -> Any:
        if (result := await self._batcher.submit(part, rows=part.rows, group=group)) is _SHED:
            raise ServiceUnavailable("process is overloaded")
        return result

    def _group_of(self, arguments: Arguments) -> Hashable:
        """Returns a key that is equal for arguments that can be joined with no change of dtype."""
        kinds: list[Any] = []
        for key, value in arguments.items():
            shape = list(getattr(value, "shape", ()))
            if shape:
                del shape[self._in_dimension]
            columns = tuple(value.dtypes.items()) if hasattr(value, "columns") else ()
            kinds.append((key, type(value), *shape, str(getattr(value, "dtype", "")), columns))
        return tuple(kinds)

    async def _run(self, parts: list[_Part]) -> list[Any]:
        if (now_ns := time.monotonic_ns()) - self._busy_until_ns > _PAUSE_MAX_NS:
            self._busy_since_ns = now_ns
        overdue = list(map(self._is_overdue, parts))
        kept = [part for part, is_overdue in zip(parts, overdue, strict=True) if not is_overdue]
        try:
            results = iter(await self._run_joined(kept) if kept else ())
        finally:
            self._busy_until_ns = time.monotonic_ns()
        return [_SHED if is_overdue else next(results) for is_overdue in overdue]

    def _is_overdue(self, part: _Part) -> bool:
        """Whether a part waited over `wait_max_ms` behind batches. Starts and wakes don't count."""
        if part.waiting_since_ns is None:
            return False
        waited_ns = self._busy_until_ns - max(part.waiting_since_ns, self._busy_since_ns)
        return waited_ns > self.wait_max_ms * 1e6

    async def _run_joined(self, parts: list[_Part]) -> list[Any]:
        edges = [0, *itertools.accumulate(part.rows for part in parts)]
        joined = {
            key: _private.join([part.arguments[key] for part in parts], self._in_dimension)
            for key in parts[0].arguments
        }
        if self.traffic:
            self.traffic.record_batch(self.name, edges[-1])
        args = [value for key, value in joined.items() if isinstance(key, int)]
        kwargs = {key: value for key, value in joined.items() if isinstance(key, str)}
        return self._cut_result(await self.invoke(*args, **kwargs), edges)

    def _cut_result(self, result: Any, edges: list[int]) -> list[Any]:
        """Splits a result among callers, even if there is one, to reset a DataFrame's index."""
        if isinstance(result, tuple) and result:
            return list(zip(*(self._cut_result(each, edges) for each in result), strict=True))
        if len(edges) == 2 and _count_rows(result, self._out_dimension) != edges[-1]:
            return [result]
        self._require_rows(result, edges[-1])
        return _private.cut(result, edges, self._out_dimension)

    def _require_rows(self, result: Any, rows: int) -> None:
        """Raises unless there is a result for each row, since callers could get wrong rows."""
        for each in result if isinstance(result, tuple) and result else [result]:
            if (found := _count_rows(each, self._out_dimension)) != rows:
                what = f"a {type(each).__name__}" if found is None else f"{found} rows"
                raise ValueError(
                    f"{self.name} gave {what} for a batch of {rows} rows. A batchable method must "
                    "give a list or an array with one result for each row"
                )

    def _join_results(self, results: list[Any]) -> Any:
        if isinstance(results[0], tuple):
            return tuple(self._join_results(list(each)) for each in zip(*results, strict=True))
        if (torch := sys.modules.get("torch")) and isinstance(results[0], torch.Tensor):
            return torch.cat(results, self._out_dimension)  # BentoML might make a list of rows.
        return _private.join(results, self._out_dimension)


def _count_rows(value: Any, dimension: int) -> int | None:
    """Returns the size of a list, or of an array's batch axis; None if it cannot be batched."""
    if isinstance(value, list):
        return len(value)
    shape = getattr(value, "shape", ())
    return int(shape[dimension]) if -len(shape) <= dimension < len(shape) else None


def _snapshot(result: Any) -> Any:
    """Copies a result, since the method may reuse its output array for the next batch."""
    if isinstance(result, tuple):
        return tuple(map(_snapshot, result))
    if isinstance(result, list):
        return list(map(_snapshot, result))
    if hasattr(result, "shape"):
        return result.clone() if hasattr(result, "clone") else copy.copy(result)
    return result
