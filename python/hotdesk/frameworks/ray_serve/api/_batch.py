"""`@serve.batch`."""

import asyncio
import functools
import inspect
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any

from hotdesk.base import errors
from hotdesk.frameworks.ray_serve.api import _context, _multiplexing
from hotdesk.worker import consumers, requests
from hotdesk.worker.batching.batcher import Batcher

_Function = Callable[..., Any]
_END = object()


@dataclass(frozen=True, kw_only=True)
class _Settings:
    max_batch_size: int
    batch_wait_timeout_s: float
    max_concurrent_batches: int
    batch_size_fn: Callable[[list[Any]], int] | None

    def __post_init__(self) -> None:
        for name in "max_batch_size", "max_concurrent_batches":
            value = getattr(self, name)
            _require(name, value, isinstance(value, int | float) and value % 1 == 0, 1)
        wait_s = self.batch_wait_timeout_s
        _require("batch_wait_timeout_s", wait_s, isinstance(wait_s, int | float), 0)
        if not (self.batch_size_fn is None or callable(self.batch_size_fn)):
            raise TypeError(f"batch_size_fn must be a function, not {self.batch_size_fn!r}")


def _require(name: str, value: Any, is_of_its_type: bool, least: int) -> None:
    if not (is_of_its_type and value >= least):
        kind = "a whole number" if least else "a number"
        error = ValueError if is_of_its_type else TypeError
        raise error(f"{name} must be {kind} of at least {least}, not {value!r}")


@dataclass(slots=True)
class _Call:
    owner: tuple[Any, ...]  # `self`, for a method.
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    model_id: str
    # A generator's items for this caller. None once its stream has ended or the caller has left.
    outputs: asyncio.Queue[Any] | None = None

    def first(self) -> Any:
        return self.args[0] if self.args else next(iter(self.kwargs.values()))


class _Batched:
    """One decorated function. Its batchers are made on demand, so it can be pickled and forked."""

    def __init__(self, function: _Function, settings: _Settings) -> None:
        self._function = function
        self._signature = inspect.signature(function)
        self._name = getattr(function, "__name__", type(function).__name__)
        self._settings = {0: settings}  # By consumer index. Consumer 0's are the default.
        self._batchers: dict[tuple[int, asyncio.AbstractEventLoop], Batcher[_Call, Any]] = {}
        self._callers = 0  # How many callers are waiting for a batch outside any request.

    def __reduce__(self) -> tuple[Any, ...]:
        return _Batched, (self._function, self.settings())

    # ---- Settings ----

    def settings(self) -> _Settings:
        return self._settings.get(consumers.index(), self._settings[0])

    def _change(self, **changes: Any) -> None:
        settings = self._settings[consumers.index()] = replace(self.settings(), **changes)
        for (consumer, _), batcher in [*self._batchers.items()]:
            if consumer == consumers.index():
                rows_max = int(settings.max_batch_size)
                batcher.set_limits(rows_max=rows_max, wait_s=settings.batch_wait_timeout_s)

    def set_max_batch_size(self, new_max_batch_size: int) -> None:
        self._change(max_batch_size=new_max_batch_size)

    def set_batch_wait_timeout_s(self, new_batch_wait_timeout_s: float) -> None:
        self._change(batch_wait_timeout_s=new_batch_wait_timeout_s)

    # ---- A caller's side ----

    def parse(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call:
        """Binds the arguments before batching, so that a bad call cannot fail the others."""
        bound = self._signature.bind(*args, **kwargs)
        owners = self._is_method_call(bound.args)
        model_id = _multiplexing.get_multiplexed_model_id()
        return _Call(bound.args[:owners], bound.args[owners:], bound.kwargs, model_id)

    def _is_method_call(self, args: tuple[Any, ...]) -> bool:
        if not args:
            return False
        if next(iter(self._signature.parameters)) in ("self", "cls"):
            return True
        method = getattr(type(args[0]), self._name, None)
        return callable(method) and inspect.unwrap(method) is inspect.unwrap(self._function)

    async def submit(self, call: _Call) -> Any:
        settings = self._settings.setdefault(consumers.index(), self._settings[0])
        rows = self._count_rows(settings, call)
        key = consumers.index(), asyncio.get_running_loop()
        batcher = self._batchers[key] = self._batchers.get(key) or self._new_batcher(settings)
        group = *map(id, call.owner), len(call.args), frozenset(call.kwargs), call.model_id
        if requests.current.get():
            return await batcher.submit(call, rows=rows, group=group)

        # Outside a request, the loop may be a constructor's or a test's. Drop its batcher after
        # the last caller, so that the loop can be freed.
        self._callers += 1
        try:
            return await batcher.submit(call, rows=rows, group=group)
        finally:
            self._callers -= 1
            if not self._callers and not batcher.is_in_replica:
                self._batchers.pop(key, None)

    async def stream(self, call: _Call) -> AsyncIterator[Any]:
        outputs = call.outputs = asyncio.Queue()
        batch = asyncio.ensure_future(self.submit(call))
        batch.add_done_callback(lambda _: outputs.put_nowait(_END))
        try:
            while (output := await outputs.get()) is not _END:
                yield output
            if call.outputs:  # Raise the batch's error, unless this caller's stream had ended.
                batch.result()
        finally:
            call.outputs = None
            if not batch.cancel() and not batch.cancelled():
                batch.exception()  # Keeps asyncio from logging it as never retrieved.

    def _count_rows(self, settings: _Settings, call: _Call) -> int:
        if not settings.batch_size_fn:
            return 1
        rows = int(settings.batch_size_fn([call.first()]))
        if rows > settings.max_batch_size:
            raise RuntimeError(
                f"batch_size_fn gives one item a size of {rows}, which is greater than "
                f"max_batch_size ({settings.max_batch_size}). Raise that, or send less"
            )
        return max(rows, 0)

    # ---- The batch's side ----

    def _new_batcher(self, settings: _Settings) -> Batcher[_Call, Any]:
        def fits(calls: list[_Call]) -> bool:
            assert settings.batch_size_fn
            size = settings.batch_size_fn([call.first() for call in calls])
            return size <= self.settings().max_batch_size

        return Batcher(
            self._run_generator if inspect.isasyncgenfunction(self._function) else self._run,
            name=self._name,
            rows_max=int(settings.max_batch_size),
            wait_s=settings.batch_wait_timeout_s,
            concurrency=int(settings.max_concurrent_batches),
            fits=fits if settings.batch_size_fn else None,
        )

    def _invoke(self, calls: list[_Call]) -> Any:
        first = calls[0]
        _multiplexing.model_id.set(first.model_id)
        args = map(list, zip(*(call.args for call in calls), strict=True))
        kwargs = {name: [call.kwargs[name] for call in calls] for name in first.kwargs}
        return self._function(*first.owner, *args, **kwargs)

    async def _run(self, calls: list[_Call]) -> Sequence[Any]:
        results = self._invoke(calls)
        if not inspect.isawaitable(results):
            raise TypeError(self._message("must be `async def`, since it has @serve.batch"))
        return self._checked(await results, len(calls))

    async def _run_generator(self, calls: list[_Call]) -> Sequence[None]:
        async with aclosing(self._invoke(calls)) as steps:
            async for step in steps:
                for call, output in zip(calls, self._checked(step, len(calls)), strict=True):
                    is_end = output is StopIteration or output is StopAsyncIteration
                    if call.outputs:
                        call.outputs.put_nowait(_END if is_end else output)
                    if is_end:
                        call.outputs = None
                await asyncio.sleep(0)  # A generator that never waits must still stream.
                if not any(call.outputs for call in calls):
                    break
        return [None] * len(calls)

    def _checked(self, results: Any, count: int) -> list[Any]:
        found = len(results) if hasattr(results, "__len__") else type(results).__name__
        if found != count:
            raise _context.RayServeException(
                self._message(f"must give one result for each of its {count} items, not {found}")
            )
        return list(results)

    def _message(self, problem: str) -> str:
        return f"{errors.place_of(self._function)}{self._name} {problem}"


def batch(
    _func: _Function | None = None,
    /,
    max_batch_size: int = 10,
    batch_wait_timeout_s: float = 0.01,
    max_concurrent_batches: int = 1,
    batch_size_fn: Callable[[list[Any]], int] | None = None,
) -> Any:
    """`@serve.batch`. Callers pass single items; the function gets lists, and returns a list."""
    settings = _Settings(
        max_batch_size=max_batch_size,
        batch_wait_timeout_s=batch_wait_timeout_s,
        max_concurrent_batches=max_concurrent_batches,
        batch_size_fn=batch_size_fn,
    )
    if _func is None:
        return functools.partial(_decorate, settings=settings)
    if not (inspect.iscoroutinefunction(_func) or inspect.isasyncgenfunction(_func)):
        raise TypeError(
            f"{errors.place_of(_func)}@serve.batch goes on an `async def` function or method, and "
            f"takes its options by keyword; it got {_func!r}"
        )
    return _decorate(_func, settings=settings)


def _decorate(function: _Function, *, settings: _Settings) -> _Function:
    batched = _Batched(function, settings)

    async def call(*args: Any, **kwargs: Any) -> Any:
        return await batched.submit(batched.parse(args, kwargs))

    def stream(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        return batched.stream(batched.parse(args, kwargs))

    wrapper: Any = stream if inspect.isasyncgenfunction(function) else call
    functools.update_wrapper(wrapper, function)
    wrapper.set_max_batch_size = batched.set_max_batch_size
    wrapper.set_batch_wait_timeout_s = batched.set_batch_wait_timeout_s
    wrapper._get_max_batch_size = lambda: batched.settings().max_batch_size
    wrapper._get_batch_wait_timeout_s = lambda: batched.settings().batch_wait_timeout_s
    return wrapper  # type: ignore[no-any-return]
