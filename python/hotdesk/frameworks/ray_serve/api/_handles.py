"""`DeploymentHandle` and its responses, over the worker's calls."""

import asyncio
import dataclasses
import functools
from collections.abc import Generator
from typing import Any, Generic, NoReturn, TypeVar

from starlette.requests import HTTPConnection

from hotdesk.frameworks.ray_serve.api import _errors, _objects
from hotdesk.frameworks.ray_serve.api._context import DeploymentID, RayServeException
from hotdesk.frameworks.ray_serve.api._objects import ObjectRef
from hotdesk.worker import calls

Result = TypeVar("Result")
Handle = TypeVar("Handle", bound="BaseHandle")

MODEL_ID_CHARACTERS_MAX = 1024

_ROUTE_FIELDS = {"method_name": "method", "multiplexed_model_id": "affinity", "stream": "is_stream"}
# Handle options that are accepted and ignored: they choose among Ray's transports and routers.
_IGNORED_OPTIONS = {
    *("use_new_handle_api", "_prefer_local_routing", "_by_reference", "_router_cls"),
    *("request_serialization", "response_serialization"),
}
# Libraries probe these attributes to learn an object's kind, so they never name a remote method.
_PROBES = {"_is_coroutine", "_is_coroutine_marker", "_asyncio_future_blocking"}


class BaseHandle:
    """A handle holds only names, so it can be made, copied and pickled with no server."""

    def __init__(self, deployment_name: str, app_name: str) -> None:
        self._route = calls.Route(app=app_name, deployment=deployment_name, method="__call__")

    @classmethod
    def _for_route(cls: type[Handle], route: calls.Route) -> Handle:
        handle = cls.__new__(cls)
        handle._route = route
        return handle

    @property
    def app_name(self) -> str:
        return self._route.app

    @property
    def deployment_name(self) -> str:
        return self._route.deployment

    @property
    def deployment_id(self) -> DeploymentID:
        return DeploymentID(self.deployment_name, self.app_name)

    def options(self, **options: Any) -> Any:
        for key in options.keys() - _ROUTE_FIELDS.keys() - _IGNORED_OPTIONS:
            raise TypeError(f"a handle has no option {key!r}. It has {', '.join(_ROUTE_FIELDS)}")
        model_id = options.get("multiplexed_model_id") or ""
        if not isinstance(model_id, str) or len(model_id) > MODEL_ID_CHARACTERS_MAX:
            raise TypeError(
                f"multiplexed_model_id must be a string of at most {MODEL_ID_CHARACTERS_MAX} "
                f"characters, not {model_id!r:.80}"
            )
        changes = {field: options[key] for key, field in _ROUTE_FIELDS.items() if key in options}
        wants_new_api = options.get("use_new_handle_api") and not isinstance(self, DeploymentHandle)
        kind = DeploymentHandle if wants_new_api else type(self)
        return kind._for_route(_changed(self._route, **changes))

    def __getattr__(self: Handle, name: str) -> Handle:
        if name in _PROBES or (name[:2] == name[-2:] == "__" and name != "__call__"):
            raise AttributeError(name)
        return self._for_route(_changed(self._route, method=name))

    def __reduce__(self) -> Any:
        return type(self)._for_route, (self._route,)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(deployment={self.deployment_name!r})"

    def _init(self, **options: Any) -> None:
        """Does nothing. In Ray it starts the handle's router."""

    def _new_call(self) -> calls.Call:
        return calls.Call(self._route)

    def _start(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> calls.Call:
        call = self._new_call()
        _send_when_ready(call, args, kwargs)
        return call


@functools.lru_cache(maxsize=1024)
def _changed(route: calls.Route, **changes: Any) -> calls.Route:
    return dataclasses.replace(route, **changes)


class DeploymentHandle(BaseHandle, Generic[Result]):
    def remote(self, /, *args: Any, **kwargs: Any) -> Any:
        kind = DeploymentResponseGenerator if self._route.is_stream else DeploymentResponse
        return kind(self._start(args, kwargs))


class _Response:
    def __init__(self, call: calls.Call) -> None:
        self._call = call
        self._was_cancelled = False

    @property
    def request_id(self) -> str:
        return self._call.request_id

    def cancel(self) -> None:
        self._was_cancelled = True
        self._call.cancel()

    def cancelled(self) -> bool:
        return self._was_cancelled

    def __reduce__(self) -> NoReturn:
        raise RayServeException(
            f"a {type(self).__name__} cannot be pickled. Await it, or pass it to .remote() as an "
            "argument of its own, and not inside a list or another object"
        )


class DeploymentResponse(_Response, Generic[Result]):
    def __await__(self) -> Generator[Any, None, Any]:
        return _objects.await_result_of(self._call)

    def result(self, *, timeout_s: float | None = None, _skip_asyncio_check: bool = False) -> Any:
        if not _skip_asyncio_check:
            _forbid_blocking("`await response`")
        return _objects.result_of(self._call, timeout_s)

    async def _to_object_ref(self) -> ObjectRef[Result]:
        return ObjectRef(call=self._call)

    def _to_object_ref_sync(self, *args: Any, **kwargs: Any) -> ObjectRef[Result]:
        return ObjectRef(call=self._call)


class DeploymentResponseGenerator(_Response, Generic[Result]):
    _was_started = False

    def __await__(self) -> NoReturn:
        raise TypeError("a DeploymentResponseGenerator cannot be awaited. Use `async for`")

    def result(self, **options: Any) -> NoReturn:
        raise TypeError("a DeploymentResponseGenerator has no result(). Iterate over it")

    def __reduce__(self) -> NoReturn:
        raise RayServeException(
            "a DeploymentResponseGenerator cannot be passed on. Iterate over it here, or pass the "
            "handle and let the callee make the call"
        )

    def __aiter__(self) -> "DeploymentResponseGenerator[Result]":
        return self

    async def __anext__(self) -> Any:
        self._was_started = True
        try:
            return await anext(self._call)
        except calls.CallError as error:
            raise _errors.translate(error, self.request_id) from None

    def __iter__(self) -> "DeploymentResponseGenerator[Result]":
        return self

    def __next__(self) -> Any:
        _forbid_blocking("`async for`")
        self._was_started = True
        try:
            return next(self._call)
        except calls.CallError as error:
            raise _errors.translate(error, self.request_id) from None

    def __del__(self) -> None:
        """Cancels a stream that was abandoned half way, which would keep a slot of the callee."""
        if self._was_started and not self._call.is_done:
            self._call.cancel()


def _forbid_blocking(remedy: str) -> None:
    if asyncio._get_running_loop():
        raise RuntimeError(
            f"Sync methods should not be called from within an `asyncio` event loop. Use {remedy} "
            "in an `async def`"
        )


# ---- Arguments ----


class Assignment(asyncio.Future[ObjectRef[Any]]):
    """What `remote` returns on a handle of Ray before 2.10. Awaiting it gives an ObjectRef."""


def _reference_in(argument: Any) -> ObjectRef[Any] | None:
    if isinstance(argument, DeploymentResponse):
        return ObjectRef(call=argument._call)
    if isinstance(argument, Assignment):
        return argument.result()
    if isinstance(argument, HTTPConnection):
        raise TypeError(
            "a Starlette request cannot be passed to a handle. Pass what the callee needs of it, "
            "such as `await request.json()`"
        )
    return argument if isinstance(argument, ObjectRef) else None


_SPECIAL = DeploymentResponse, Assignment, ObjectRef, HTTPConnection


def _send_when_ready(call: calls.Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Resolves response and reference arguments, then sends. An error becomes the call's result."""

    def value_of(argument: Any) -> Any:
        reference = _reference_in(argument)
        return argument if reference is None else reference._get()

    try:
        special = [each for each in (*args, *kwargs.values()) if isinstance(each, _SPECIAL)]
        for reference in filter(None, map(_reference_in, special)):
            if reference._call and not reference._is_ready():
                again = functools.partial(_send_when_ready, call, args, kwargs)
                return reference._call.when_done(again)
        if special:
            args = tuple(map(value_of, args))
            kwargs = {key: value_of(argument) for key, argument in kwargs.items()}
        call.send(args, kwargs)
    except Exception as error:
        call.fail(error)
