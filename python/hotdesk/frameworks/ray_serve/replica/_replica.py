"""A replica's life, in Ray's order: __init__, lifespan, reconfigure, check_health, __del__."""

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
    """Runs the constructor for `share_weights`. Each replica's `lifecycle` gets the result."""
    context = _context.enter(stand_in)
    _logs.configure({**options["logging_config"], "logs_dir": None}, context)
    with _missing.explained():
        instance = event_loop.run_before_fork(construct(_with_own_arguments(deployment, stand_in)))
    if context.was_asked_for:
        raise Unshareable("called serve.get_replica_context(), which differs in each replica")
    return instance


@asynccontextmanager
async def lifecycle(
    deployment: Deployment, options: Options, replica: Replica, servable: Any
) -> AsyncIterator[Service]:
    context = _context.enter(replica)
    slots = replica.settings["max_ongoing_requests"]
    is_ingress = _ingress.app_of(deployment.func_or_class) is not None
    _logs.configure(options["logging_config"], context)
    async with AsyncExitStack() as stack:
        stack.push_async_callback(_multiplexing.unload_all)
        with _missing.explained():
            if servable is None:
                servable = await construct(_with_own_arguments(deployment, replica))
            context.servable_object = servable
            if destructor := getattr(servable, "__del__", None):
                stack.callback(_disable_del, type(servable))
                stack.push_async_callback(_call, destructor)
            state = None
            if not is_ingress:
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
        yield Service(
            app=old_starlette.accommodate(app, replica.route_prefix),
            state=state,
            takes_websockets=is_ingress,
            check_health=check_health,
            answer=_answers.Answerer(servable, slots).answer,
            configure=configure,
        )
    await calls.finish()  # Last, since a destructor may make calls.


def _with_own_arguments(deployment: Deployment, replica: Replica) -> Deployment:
    """Copies the arguments of .bind(), since in Ray each replica has its own."""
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
        _disable_del(cls)
        raise
    return instance


def _disable_del(cls: Any) -> None:
    """Keeps the garbage collector from calling `__del__` again, or on a half-built object."""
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
    """Returns the user's code as an async function of the request."""
    if not callable(servable):
        message = f"{type(servable).__name__} has no __call__ method to take a request"

        async def refuse(request: Any) -> None:
            raise UserError(message)

        return refuse
    function = servable if inspect.isroutine(servable) else servable.__call__
    handler = _awaitable(function, threads=slots)
    if _answers.is_auto_batched(function):
        handler = functools.partial(_answers.call_auto_batched, servable, function)
    return handler if inspect.signature(function).parameters else lambda request: handler()


def _awaitable(function: Callable[..., Any], *, threads: int) -> Callable[..., Awaitable[Any]]:
    """Makes a function async. A plain `def` runs on the event loop, unless threads are on."""
    if inspect.iscoroutinefunction(function):
        return function
    if not _answers.uses_threads():
        return functools.partial(_call, function)
    pool = ThreadPoolExecutor(threads)

    async def call_in_thread(*args: Any) -> Any:
        result = await _answers.in_thread(pool, function, *args)
        return await result if inspect.iscoroutine(result) else result

    return call_in_thread


async def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        result = function(*args, **kwargs)
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:
            raise
        # The call never entered the user's code, so a traceback would show none of it.
        name = getattr(function, "__name__", "")
        remedy = _REMEDIES.get(name, "Check its parameters")
        raise UserError(f"{errors.place_of(function)}{error}. {remedy}") from None
    # A decorator can hide that a function is async, so only its result tells.
    return await result if inspect.iscoroutine(result) else result
