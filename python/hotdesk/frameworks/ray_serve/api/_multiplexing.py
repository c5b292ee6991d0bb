"""`@serve.multiplexed`: many models behind one deployment, of which each replica keeps a few."""

import asyncio
import contextvars
import functools
import inspect
import types
import weakref
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from hotdesk.base import errors
from hotdesk.frameworks.ray_serve.api._graph import Node
from hotdesk.worker import consumers, requests

HEADER = "serve_multiplexed_model_id"

_SPELLINGS = HEADER.encode(), HEADER.replace("_", "-").encode()  # Proxies may drop underscores.
_CAPACITY = "_hotdesk_models_max"
_DEFAULT_CAPACITY, _UNLIMITED = 3, -1

_loaders: "weakref.WeakSet[Any]" = weakref.WeakSet()  # Every function with the decorator.

# The model id in a handle's call, a batch or a loader. An HTTP request has it in a header.
model_id: contextvars.ContextVar[str | None] = contextvars.ContextVar("model_id", default=None)


def get_multiplexed_model_id() -> str:
    if (chosen := model_id.get()) is not None:
        return chosen
    return next(filter(None, map(requests.current_header, _SPELLINGS)), b"").decode(
        errors="replace"
    )


def models_per_replica(nodes: list[Node]) -> Iterator[int]:
    """Yields how many models a replica keeps, or 0, for each deployment of an app.

    A `@serve.multiplexed` loader that no deployment's code names, as in an argument, counts for
    every deployment that has no callees. A wrong guess is harmless until a request names a model.
    """
    named = [_loaders_of(node.deployment.func_or_class) for node in nodes]
    unnamed = set(_loaders).difference(*named)
    for node, own in zip(nodes, named, strict=True):
        functions = _functions_of(node.deployment.func_or_class)
        decorates_at_run_time = any("multiplexed" in each.__code__.co_names for each in functions)
        loaders = own if own or node.callees else unnamed
        capacities = (getattr(loader, _CAPACITY) for loader in loaders)
        yield max(capacities, default=_DEFAULT_CAPACITY if decorates_at_run_time else 0)


def _loaders_of(code: Any) -> set[Any]:
    own = _functions_of(code)
    named = [each.__globals__.get(name) for each in own for name in each.__code__.co_names]
    reachable = [*own, *(function for each in named for function in _functions_of(each))]
    return {function for function in reachable if hasattr(function, _CAPACITY)}


def _functions_of(code: Any) -> list[Any]:
    """Returns a class's methods, or a function itself."""
    bases = code.__mro__ if issubclass(type(code), type) else ()
    found = [code, *(member for base in bases for member in vars(base).values())]
    return [each for each in found if type(each) is types.FunctionType]


class _Models:
    """One replica's models from one loader. A model that several requests want is loaded once."""

    def __init__(self, load: Callable[[str], Awaitable[Any]], capacity: int) -> None:
        self._load, self._capacity = load, capacity
        self._loaded: OrderedDict[str, Any] = OrderedDict()  # The least recently used is first.
        self._loading: dict[str, asyncio.Task[Any]] = {}
        self._one_at_a_time = asyncio.Lock()

    async def get(self, name: str) -> Any:
        if name in self._loaded:
            self._loaded.move_to_end(name)
            return self._loaded[name]
        if name not in self._loading:
            # Load outside the request's context, since the load outlives a cancelled request.
            context = contextvars.copy_context()
            context.run(requests.current.set, None)
            context.run(model_id.set, name)
            self._loading[name] = context.run(asyncio.ensure_future, self._evict_and_load(name))
        return await asyncio.shield(self._loading[name])

    async def _evict_and_load(self, name: str) -> Any:
        try:
            async with self._one_at_a_time:
                if len(self._loaded) >= self._capacity:
                    await _unload(*self._loaded.popitem(last=False))
                model = self._loaded[name] = await self._load(name)
                return model
        finally:
            del self._loading[name]

    async def unload_all(self) -> None:
        while self._loaded:
            await _unload(*self._loaded.popitem(last=False))


async def _unload(name: str, model: Any) -> None:
    """Calls the model's `__del__` at once, as Ray does, since the next model needs the memory."""
    if not (destructor := getattr(model, "__del__", None)):
        return
    try:
        if inspect.iscoroutinefunction(destructor):
            await destructor()
        else:
            await asyncio.to_thread(destructor)
    except Exception as error:
        errors.warn(f"the model {name!r} failed to unload: {errors.explain(error)}")


def multiplexed(func: Any = None, max_num_models_per_replica: int = _DEFAULT_CAPACITY) -> Any:
    limit = max_num_models_per_replica
    if type(limit) is not int:
        raise TypeError(f"max_num_models_per_replica must be an integer, not {limit!r}")
    if limit <= 0 and limit != _UNLIMITED:
        raise ValueError(f"max_num_models_per_replica must be positive, or -1, not {limit}")
    capacity = 1 << 30 if limit == _UNLIMITED else limit

    def decorate(loader: Any) -> Any:
        if not inspect.iscoroutinefunction(loader):
            raise TypeError(f"@serve.multiplexed takes an `async def`, not {loader!r}")
        parameters = list(inspect.signature(loader).parameters)
        if len(parameters) not in (1, 2):
            raise TypeError("@serve.multiplexed takes a function or a method of one model id")

        @functools.wraps(loader)
        async def get_model(*args: Any, **kwargs: Any) -> Any:
            if len(args) + len(kwargs) != len(parameters):
                raise TypeError(
                    f"{loader.__qualname__}() takes exactly one argument, the model's id"
                )
            return await _get_model(loader, capacity, *args, *kwargs.values())

        setattr(get_model, _CAPACITY, capacity)
        _loaders.add(get_model)
        return get_model

    return decorate if func is None else decorate(func)


_models: dict[tuple[int, Any, tuple[int, ...]], _Models] = {}  # By consumer, loader and `self`.


async def _get_model(loader: Any, capacity: int, *arguments: Any) -> Any:
    *instance, name = arguments
    if not isinstance(name, str):
        raise TypeError(f"a model's id must be a string, not {name!r:.80}")
    if not name:
        raise ValueError(
            f"the model's id is empty. Send the header {HEADER}, or use "
            "handle.options(multiplexed_model_id=...)"
        )
    key = consumers.index(), loader, tuple(map(id, instance))
    if key not in _models:
        _models[key] = _Models(functools.partial(loader, *instance), capacity)
    return await _models[key].get(name)


async def unload_all() -> None:
    """Unloads a stopping replica's models, since their `__del__` may have something to save."""
    for (consumer, *_), models in list(_models.items()):
        if consumer == consumers.index():
            await models.unload_all()
