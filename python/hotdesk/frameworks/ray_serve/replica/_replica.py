"""A replica's life, in Ray's order: __init__, lifespan, reconfigure, check_health, __del__."""

import asyncio
import contextvars
import functools
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from hotdesk.base import errors
from hotdesk.base.errors import Unshareable, UserError
from hotdesk.frameworks.ray_serve.api import _context, _multiplexing
from hotdesk.frameworks.ray_serve.api._copying import copy_of_all, copy_of_data
from hotdesk.frameworks.ray_serve.api._deployment import Deployment
from hotdesk.frameworks.ray_serve.config import _missing
from hotdesk.frameworks.ray_serve.config._plan import Options
from hotdesk.frameworks.ray_serve.replica import (
    _answers,
    _http,
    _ingress,
    _logs,
    _runtime_config,
    _shared_app,
)
from hotdesk.spec.adapter import Replica, Service
from hotdesk.worker import calls, event_loop
from hotdesk.worker.replica import old_starlette
from hotdesk.worker.replica.lifespan import lifespan

_REMEDIES = {
    "__init__": "The constructor gets the arguments of .bind(), so make the two agree",
    "__call__": "Write __call__(self, request)",
    "reconfigure": "Write reconfigure(self, config)",
}


def construct_once(deployment: Deployment, options: Options, stand_in: Replica) -> Any:
    """For `share_weights`. What this returns is given to `lifecycle` in each replica."""
    context = _enter_context(options, stand_in)
    _logs.configure({**options["logging_config"], "logs_dir": None}, context)
    with _missing.explained():
        instance = event_loop.run_before_fork(construct(_with_own_arguments(deployment, stand_in)))
    if context.was_asked_for:
        raise Unshareable("called serve.get_replica_context(), which differs in each replica")
    return instance


def _enter_context(options: Options, replica: Replica) -> _context.ReplicaContext:
    actor = {**options.get("ray_actor_options", {}), **replica.settings}
    resources = {"CPU": actor.get("num_cpus", 1.0), "GPU": actor.get("num_gpus", 0.0)}
    return _context.enter(replica, resources)


@asynccontextmanager
async def lifecycle(
    deployment: Deployment, options: Options, replica: Replica, servable: Any
) -> AsyncIterator[Service]:
    context = _enter_context(options, replica)
    slots = {**options, **replica.settings}["max_ongoing_requests"]
    _logs.configure(options["logging_config"], context)
    async with AsyncExitStack() as stack:
        stack.push_async_callback(_multiplexing.unload_all)
        with _missing.explained():
            if servable is None:
                servable = await construct(_with_own_arguments(deployment, replica))
            context.servable_object = servable
            if destructor := getattr(servable, "__del__", None):
                stack.callback(_disarm, type(servable))
                stack.push_async_callback(_call, destructor)
            state = None
            if _ingress.app_of(deployment.func_or_class) is None:
                app = _http.plain_app(_handler(servable, slots))
            else:
                app = _ingress.build(servable, replica)
                with _shared_app.keeping_state(app):
                    state = await stack.enter_async_context(lifespan(app))

            async def configure(runtime_config: str | None) -> None:
                await reconfigure(
                    servable, _runtime_config.user_config(options, runtime_config), context.rank
                )

            await configure(replica.runtime_config)
        check_health = None
        if hasattr(servable, "check_health"):
            check_health = _awaitable(servable.check_health, threads=1)
        app = old_starlette.accommodate(app, replica.route_prefix)
        answer = _answers.Answerer(servable, slots).answer
        yield Service(
            app=app,
            state=state,
            takes_websockets=_ingress.app_of(deployment.func_or_class) is not None,
            check_health=check_health,
            answer=answer,
            configure=configure,
        )
    await calls.finish()  # Last, since a destructor may make some.


def _with_own_arguments(deployment: Deployment, replica: Replica) -> Deployment:
    """Under Ray, a replica's arguments are neither its module's globals nor another replica's."""
    copy_of = copy_of_all if replica.shares_process else copy_of_data
    try:
        args, kwargs = copy_of(deployment.init_args), copy_of(deployment.init_kwargs)
    except TypeError as error:
        raise UserError(
            f"each replica of {deployment.name} needs its own copy of the arguments of .bind(): "
            f"{error}. Make that object in the constructor"
        ) from None
    return deployment.options(init_args=args, init_kwargs=kwargs)


async def construct(deployment: Deployment) -> Any:
    cls: Any = deployment.func_or_class
    if not inspect.isclass(cls):
        return cls
    instance: Any = object.__new__(cls) if cls.__new__ is object.__new__ else cls.__new__(cls)
    try:
        await _call(instance.__init__, *deployment.init_args, **deployment.init_kwargs)
    except BaseException:
        _disarm(cls)
        raise
    return instance


def _disarm(cls: Any) -> None:
    """The garbage collector must not call `__del__` a second time, nor on a half-built object."""
    if hasattr(cls, "__del__"):
        cls.__del__ = lambda self: None


async def reconfigure(servable: Any, user_config: Any, rank: _context.ReplicaRank) -> None:
    if not hasattr(servable, "reconfigure"):
        return
    if "rank" in inspect.signature(servable.reconfigure).parameters:
        await _call(servable.reconfigure, user_config, rank=rank)
    elif user_config is not None:
        await _call(servable.reconfigure, user_config)


def _handler(servable: Any, slots: int) -> Callable[[Any], Awaitable[Any]]:
    """The user's code as an async function of the request."""
    if not callable(servable):
        message = f"{type(servable).__name__} has no __call__ method to take a request"

        async def refuse(request: Any) -> None:
            raise UserError(message)

        return refuse
    function = servable if inspect.isroutine(servable) else servable.__call__
    handler = _awaitable(function, threads=slots)
    if _answers.takes_turns(function):
        handler = functools.partial(_answers.take_turn, servable, function)
    return handler if inspect.signature(function).parameters else lambda request: handler()


def _awaitable(function: Callable[..., Any], *, threads: int) -> Callable[..., Awaitable[Any]]:
    """A plain `def` runs on the event loop, one call at a time, unless threads are asked for."""
    if inspect.iscoroutinefunction(function):
        return function
    if not _answers.uses_threads():
        return functools.partial(_call, function)
    pool = ThreadPoolExecutor(threads)

    async def call_in_thread(*args: Any) -> Any:
        run = contextvars.copy_context().run
        result = await asyncio.get_running_loop().run_in_executor(pool, run, function, *args)
        return await result if inspect.iscoroutine(result) else result

    return call_in_thread


async def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        result = function(*args, **kwargs)
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:
            raise
        # It never got into the user's code, so a traceback would show nothing of theirs.
        name = getattr(function, "__name__", "")
        remedy = _REMEDIES.get(name, "Check its parameters")
        raise UserError(f"{errors.place_of(function)}{error}. {remedy}") from None
    # A decorator can hide that a function is async, so only its result tells.
    return await result if inspect.iscoroutine(result) else result
