"""The callee's end of a handle: finds the method, and runs it where Ray would."""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import os
from collections.abc import AsyncIterator, Generator
from concurrent.futures import ThreadPoolExecutor
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any

from hotdesk.frameworks.ray_serve.api import _multiplexing
from hotdesk.frameworks.ray_serve.api._context import RayServeException
from hotdesk.spec.adapter import Route
from hotdesk.worker.batching import auto_batch

_END = object()


def is_plain_def(function: Any) -> bool:
    kinds = inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction
    layers = function, inspect.unwrap(function)
    return not any(is_kind(layer) for is_kind in kinds for layer in layers)


def uses_threads() -> bool:
    """Returns whether a plain `def` is to run on a thread, and not on the event loop."""
    return os.environ.get("RAY_SERVE_RUN_SYNC_IN_THREADPOOL") == "1"


def is_auto_batched(function: Any) -> bool:
    return auto_batch.is_on() and is_plain_def(function)


async def call_auto_batched(servable: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = await auto_batch.call(functools.partial(function, *args, **kwargs), owner=servable)
    return await result if isinstance(result, CoroutineType) else result


async def in_thread(pool: ThreadPoolExecutor, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    call = functools.partial(contextvars.copy_context().run, function, *args, **kwargs)
    return await asyncio.get_running_loop().run_in_executor(pool, call)


class Answerer:
    def __init__(self, servable: Any, slots: int) -> None:
        self._servable = servable
        self._pool = ThreadPoolExecutor(slots) if uses_threads() else None

    async def answer(self, route: Route, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        method = self._find(route.method)
        _multiplexing.model_id.set(route.affinity)
        if is_auto_batched(method):
            result = await call_auto_batched(self._servable, method, *args, **kwargs)
        elif self._pool is None or inspect.iscoroutinefunction(method):
            result = method(*args, **kwargs)
        else:
            result = await in_thread(self._pool, method, *args, **kwargs)
        if isinstance(result, CoroutineType):
            result = await result

        is_generator = isinstance(result, GeneratorType | AsyncGeneratorType)
        if is_generator and not route.is_stream:
            raise TypeError(
                f"Method '{route.method}' returned a generator. Call it with "
                "handle.options(stream=True)"
            )
        if route.is_stream and not is_generator:
            raise TypeError(
                f"Method '{route.method}' was called with handle.options(stream=True), but it did "
                "not return a generator"
            )
        return self._iterate(result) if isinstance(result, GeneratorType) else result

    def _find(self, name: str) -> Any:
        if inspect.isroutine(self._servable):
            return self._servable
        if callable(method := getattr(self._servable, name, None)):
            return method
        kind = type(self._servable)
        public = [each for each in dir(kind) if each[0] != "_" and callable(getattr(kind, each))]
        raise RayServeException(
            f"Tried to call a method {name!r} that does not exist. Available methods: {public}."
        )

    async def _iterate(self, generator: Generator[Any, None, None]) -> AsyncIterator[Any]:
        pool, step = self._pool, functools.partial(next, generator, _END)
        try:
            while (item := await in_thread(pool, step) if pool else step()) is not _END:
                yield item
        finally:
            with contextlib.suppress(ValueError):  # A thread is still running the generator.
                generator.close()
