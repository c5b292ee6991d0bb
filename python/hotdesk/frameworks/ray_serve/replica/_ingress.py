"""`@serve.ingress`: an ASGI app in front of a class, whose methods may be the app's routes.

FastAPI sees such a method as a plain function, and takes `self` for a query parameter. So each
replica builds those routes again around bound methods, which then cost a request nothing extra.
A process has replicas of one deployment only, so it may change an app that several classes share.
"""

import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from hotdesk.base.errors import UserError, place_of
from hotdesk.frameworks.ray_serve.api import _errors
from hotdesk.frameworks.ray_serve.replica import _http, _shared_app
from hotdesk.spec.adapter import AsgiApp, Replica
from hotdesk.worker import consumers

_APP = "_hotdesk_ingress"

decorated: list[type] = []  # Every class that @serve.ingress has made.


class _NoMethods:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.args, self.kwargs = args, kwargs


def ingress(app: Any) -> Callable[..., type]:
    if not callable(app) or inspect.isclass(app):
        raise TypeError(f"@serve.ingress takes an ASGI app or a function that builds one: {app!r}")

    def decorate(cls: Any = _NoMethods) -> type:
        if not inspect.isclass(cls):
            raise ValueError("@serve.ingress takes a class, and goes below @serve.deployment")
        if "__call__" in dir(cls):
            raise ValueError(f"{cls.__name__} has @serve.ingress, so it must not have __call__")
        # A subclass, so that one class can be put behind several apps.
        names = {key: getattr(cls, key) for key in ("__module__", "__qualname__", "__doc__")}
        subclass = types.new_class(cls.__name__, (cls,), exec_body=lambda body: body.update(names))
        setattr(subclass, _APP, staticmethod(app))
        decorated.append(subclass)
        return subclass

    return decorate


def app_of(code: Any) -> Any:
    """Returns the app or the builder that a class got from @serve.ingress, or None."""
    return getattr(code, _APP, None)


def unbound(instance: Any) -> AsgiApp:
    """Returns the instance's ASGI app, whose routes are not yet bound to `self`."""
    given = app_of(type(instance))
    is_builder = inspect.isfunction(given) and len(inspect.signature(given).parameters) < 3
    app: AsgiApp = given() if is_builder else given
    return app


def build(instance: Any, replica: Replica) -> AsgiApp:
    """Returns the ASGI app that serves this replica, with its routes bound."""
    app = unbound(instance)
    if isinstance(handlers := getattr(app, "exception_handlers", None), dict):
        for kind in _errors.UNAVAILABLE:
            handlers.setdefault(kind, _http.answer_unavailable)
    if routing := sys.modules.get("fastapi.routing"):
        _shared_app.instances[consumers.index()] = instance
        for route_class in routing.APIRoute, routing.APIWebSocketRoute:
            _bind_routes(app, instance, route_class, replica.shares_process)
    return app


def _routers(app: Any) -> Iterator[Any]:
    """Yields the app's router, and each router that is included in it or mounted on it."""
    router = getattr(app, "router", app)
    if isinstance(getattr(router, "routes", None), list):
        yield router
        for route in router.routes:
            # Older FastAPI copies an included router's routes; newer keeps the router.
            yield from _routers(getattr(route, "original_router", getattr(route, "app", None)))
    elif (wrapped := getattr(app, "app", None)) is not None:  # Middleware.
        yield from _routers(wrapped)


def _bind_routes(app: Any, instance: Any, route_class: type[Any], is_shared: bool) -> None:
    cls = type(instance)
    for router in _routers(app):
        for route in list(router.routes):
            if not isinstance(route, route_class) or not _is_function(route.endpoint):
                continue
            owners = _owners(route.endpoint, [cls, *decorated])
            if cls in owners and not inspect.signature(route.endpoint).parameters:
                raise UserError(
                    f"{place_of(route.endpoint)}the route {route.path} is a method, so its first "
                    "parameter must be self"
                )
            if cls in owners:
                _rebuild(route, _bound(route.endpoint, instance, is_shared), route_class)
            elif owners:
                router.routes[:] = [kept for kept in router.routes if kept is not route]
        if hasattr(router, "_mark_routes_changed"):  # Newer FastAPI caches included routes.
            router._mark_routes_changed()


def _is_function(endpoint: Any) -> bool:
    return not inspect.ismethod(endpoint) and inspect.isfunction(inspect.unwrap(endpoint))


def _bound(function: Any, instance: Any, is_shared: bool) -> Any:
    """Returns the endpoint, bound to its instance."""
    if not hasattr(function, "__wrapped__"):
        if is_shared:
            return _shared_app.bind_to_each(function)
        return types.MethodType(function, instance)

    # As in Ray, a decorator gets `self` by keyword, since some accept only keyword arguments.
    signature = inspect.signature(function)
    first, *rest = (each.replace(kind=each.KEYWORD_ONLY) for each in signature.parameters.values())
    depends = sys.modules["fastapi"].Depends(_shared_app.get_instance)
    first = first.replace(default=depends, annotation=first.empty)
    function.__signature__ = signature.replace(parameters=[first, *rest])
    return function


def _owners(function: Any, classes: list[type]) -> list[type]:
    """Returns the classes that have the function as a method."""
    if owners := [cls for cls in classes if function in _methods(cls)]:
        return owners
    # Fall back on `__qualname__`: a decorator or a later namesake can hide a method from its class.
    if next(iter(inspect.signature(function).parameters), None) != "self":
        return []
    home = function.__module__, function.__qualname__.rpartition(".")[0]
    return [
        cls
        for cls in classes
        if any((base.__module__, base.__qualname__) == home for base in cls.__mro__)
    ]


@functools.cache
def _methods(cls: type) -> set[Any]:
    members = (member for base in cls.__mro__ for member in vars(base).values())
    functions = [member for member in members if inspect.isfunction(member)]
    return {*functions, *map(inspect.unwrap, functions)}


def _rebuild(route: Any, endpoint: Any, route_class: type[Any]) -> None:
    """Constructs the route again. FastAPI keeps each of its arguments as an attribute."""
    names = inspect.signature(route_class).parameters.keys() - {"path", "endpoint"}
    arguments = {name: getattr(route, name) for name in names if hasattr(route, name)}
    route.__init__(route.path, endpoint=endpoint, **arguments)
