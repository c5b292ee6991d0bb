"""One FastAPI app in front of the several replicas of a process, each with its own instance."""

import functools
import inspect
import types
from collections.abc import Iterator
from contextlib import aclosing, contextmanager
from typing import Any

from hotdesk.base.errors import UserError
from hotdesk.worker import consumers

instances: dict[int, Any] = {}  # By consumer index.


async def get_instance() -> Any:
    """Returns this replica's instance. It is async so that `Depends` does not use a thread."""
    return instances[consumers.index()]


def bind_to_each(function: Any) -> types.MethodType:
    """Returns a method whose `self` is the instance of whichever replica calls it."""
    # One wrapper per kind of function, since FastAPI treats each differently. The wrappers run
    # with the user's globals, so they take what they need from this closure.
    index, closing = consumers.index, aclosing

    def plain(instances: Any, /, **arguments: Any) -> Any:
        return function(instances[index()], **arguments)

    async def coroutine(instances: Any, /, **arguments: Any) -> Any:
        return await function(instances[index()], **arguments)

    def generator(instances: Any, /, **arguments: Any) -> Any:
        yield from function(instances[index()], **arguments)

    async def async_generator(instances: Any, /, **arguments: Any) -> Any:
        async with closing(function(instances[index()], **arguments)) as items:
            async for item in items:
                yield item

    kinds = (
        (inspect.iscoroutinefunction, coroutine),
        (inspect.isgeneratorfunction, generator),
        (inspect.isasyncgenfunction, async_generator),
    )
    like: Any = next((kind for is_kind, kind in kinds if is_kind(function)), plain)
    # Give the wrapper the user's globals, where older FastAPI looks up string annotations.
    method = types.FunctionType(like.__code__, function.__globals__, closure=like.__closure__)
    return types.MethodType(functools.update_wrapper(method, function), instances)


@contextmanager
def keeping_state(app: Any) -> Iterator[None]:
    """Fails if a lifespan replaces what another replica's lifespan has put in `app.state`."""
    state = getattr(getattr(app, "state", None), "_state", {})
    before = dict(state) if consumers.index() else {}
    yield
    if replaced := [name for name, value in before.items() if state.get(name) is not value]:
        raise UserError(
            f"with replicas_per_process, the replicas share one app, and each one's lifespan "
            f"replaces app.state.{replaced[0]}. Keep that on self, or give @serve.ingress a "
            "function that builds the app"
        )
