"""Batchable methods: arguments are joined along one dimension, and results cut at the same rows."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from typing import Any

from hotdesk.frameworks.bentoml import _private
from hotdesk.worker.batching import Batcher

Arguments = dict[int | str, Any]  # By position, or by name.
Invoke = Callable[..., Awaitable[Any]]


class BatchedMethod:
    """Callers pass a small batch and get their own rows back, whoever else was in the batch."""

    def __init__(
        self,
        invoke: Invoke,
        *,
        name: str,
        rows_max: int,
        dimensions: tuple[int, int],
        on_batch: Callable[[int], None],
    ) -> None:
        self._invoke = invoke
        self._rows_max = rows_max
        self._in_dimension, self._out_dimension = dimensions
        self._on_batch = on_batch
        self._batcher = Batcher(self._run, name=name, rows_max=rows_max, isolates_failures=True)

    async def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        arguments: Arguments = {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]
        counts = {_count_rows(value, self._in_dimension) for value in arguments.values()}
        if None in counts or not counts:
            return await self._invoke(*args, **kwargs)
        if len(counts) > 1:
            raise ValueError("All batchable arguments must have the same batch size.")

        rows, group = counts.pop() or 0, self._group_of(arguments)
        if rows <= self._rows_max:
            return await self._batcher.submit((arguments, rows), rows=rows, group=group)
        edges = [*range(0, rows, self._rows_max), rows]
        parts = {key: _private.cut(arguments[key], edges, self._in_dimension) for key in arguments}
        results = await asyncio.gather(
            *(
                self(*args, **kwargs)
                for values in zip(*parts.values(), strict=True)
                for args, kwargs in [_unpack(dict(zip(parts, values, strict=True)))]
            )
        )
        return self._join_results(results)

    def _group_of(self, arguments: Arguments) -> Hashable:
        """Joining others would fail, or would change the type of someone's numbers."""
        kinds: list[Any] = []
        for key, value in arguments.items():
            shape = list(getattr(value, "shape", ()))
            if shape:
                del shape[self._in_dimension]
            columns = tuple(getattr(value, "columns", ())) if self._in_dimension == 0 else ()
            kinds.append((key, type(value), *shape, str(getattr(value, "dtype", "")), columns))
        return tuple(kinds)

    async def _run(self, calls: list[tuple[Arguments, int]]) -> list[Any]:
        edges = [0]
        for _, rows in calls:
            edges.append(edges[-1] + rows)
        joined = {
            key: _private.join([arguments[key] for arguments, _ in calls], self._in_dimension)
            for key in calls[0][0]
        }
        self._on_batch(edges[-1])
        args, kwargs = _unpack(joined)
        return self._cut_result(await self._invoke(*args, **kwargs), edges)

    def _cut_result(self, result: Any, edges: list[int]) -> list[Any]:
        if len(edges) == 2:
            return [result]
        if isinstance(result, tuple):
            return list(zip(*(self._cut_result(each, edges) for each in result), strict=True))
        if _count_rows(result, self._out_dimension) != edges[-1]:
            # The batch runs again in halves, so that no caller gets rows of another.
            raise ValueError(f"a batch of {edges[-1]} rows gave a result of another size")
        return _private.cut(result, edges, self._out_dimension)

    def _join_results(self, results: list[Any]) -> Any:
        if isinstance(results[0], tuple):
            return tuple(self._join_results(list(each)) for each in zip(*results, strict=True))
        return _private.join(results, self._out_dimension)


def _count_rows(value: Any, dimension: int) -> int | None:
    """None for what has no rows, and so cannot be joined with anything."""
    if isinstance(value, list):
        return len(value)
    shape = getattr(value, "shape", ())
    return int(shape[dimension]) if -len(shape) <= dimension < len(shape) else None


def _unpack(arguments: Arguments) -> tuple[list[Any], dict[str, Any]]:
    return (
        [value for key, value in arguments.items() if isinstance(key, int)],
        {key: value for key, value in arguments.items() if isinstance(key, str)},
    )
