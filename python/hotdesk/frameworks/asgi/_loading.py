"""Imports an ASGI app, describes it, and runs its lifespan in a replica."""

import inspect
import logging
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from hotdesk import spec
from hotdesk.base import importing
from hotdesk.base.errors import UserError
from hotdesk.config import tls
from hotdesk.frameworks import asgi
from hotdesk.spec import adapter
from hotdesk.spec.adapter import AsgiApp, Lifecycle, OtherFramework, Replica, Service
from hotdesk.worker import event_loop
from hotdesk.worker.replica import old_starlette
from hotdesk.worker.replica.lifespan import lifespan
from hotdesk.worker.replica.proxy_headers import behind_proxy


def import_module(code: dict[str, Any]) -> None:
    importing.import_module(code["text"], code["app_dir"])


def load(code: dict[str, Any]) -> "AsgiCode":
    return AsgiCode(spec.Target(**code))


class AsgiCode:
    def __init__(self, target: spec.Target) -> None:
        self._target = target
        _provide_loggers()
        self._app: AsgiApp | None = None  # Set by `construct_once`, for replicas to share.
        try:
            self._found = importing.resolve(target.text, target.app_dir)
        except ModuleNotFoundError as error:
            if error.name == "ray":
                raise OtherFramework("ray_serve", target) from None
            raise
        if "ray.serve" in sys.modules:  # The app uses Ray Serve: reload it with our shim.
            raise OtherFramework("ray_serve", target)
        if type(self._found).__module__.startswith(("bentoml.", "_bentoml_sdk.")):
            raise OtherFramework("bentoml", target)

        if not any(_takes(self._found, count) for count in (3, 1, 0)):
            raise self._not_an_app(self._found)
        tls.refuse_variables("UVICORN")
        if target.arguments:
            raise UserError(
                f"{target.text} is an ASGI app, which takes no key=value arguments. "
                "Pass settings in environment variables"
            )

    def _not_an_app(self, found: Any) -> UserError:
        if _takes(found, 2):
            return UserError(
                f"{self._target.text} looks like a WSGI app. Wrap it, as in "
                "`app = asgiref.wsgi.WsgiToAsgi(wsgi_app)`, and name that"
            )
        return UserError(
            f"{self._target.text} gives a {type(found).__name__}. Name an ASGI app, a function "
            "with no parameters that makes one, or a bound Ray Serve deployment"
        )

    def describe(self) -> spec.App:
        deployment = spec.Deployment(
            name=importing.split(self._target.text)[1],
            template=asgi.template_for(self._target),
            lanes=[spec.Lane(slots=spec.SLOTS_MAX)],
        )
        if not _is_factory(self._found):
            deployment.one_per_process_because = (
                "it is one app object, whose state they would all overwrite. Name a function "
                "that makes the app"
            )
        return spec.App(route_prefix=self._target.route_prefix or "/", deployments=[deployment])

    def construct(self, replica: Replica) -> Lifecycle:
        return self._serve(replica.route_prefix)

    def construct_once(self, stand_in: Replica) -> "AsgiCode":
        async def make_app() -> AsgiApp:
            return self._make_app()

        self._app = event_loop.run_before_fork(make_app())
        return self

    @asynccontextmanager
    async def _serve(self, route_prefix: str) -> AsyncIterator[Service]:
        app = self._make_app() if self._app is None else self._app
        async with lifespan(app, finishes_startup=True) as state:
            app = old_starlette.accommodate(app, route_prefix)
            yield Service(
                app=behind_proxy(app),
                state=state,
                takes_websockets=True,
                runs_on_after_disconnect=True,
            )

    def _make_app(self) -> AsgiApp:
        found = self._found
        if _is_factory(found):
            found = found()
        if _takes(found, 3):
            app: AsgiApp = found
            return app
        if not _takes(found, 1):
            raise self._not_an_app(found)

        async def from_asgi_2(
            scope: adapter.Scope, receive: adapter.Receive, send: adapter.Send
        ) -> None:
            await found(scope)(receive, send)

        return from_asgi_2


def _provide_loggers() -> None:
    """Sets up uvicorn's loggers, which many apps write to or take handlers from."""
    for name in "uvicorn", "uvicorn.access":
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(levelname)s: %(message)s"))
        logger = logging.getLogger(name)
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False


def _is_factory(found: Any) -> bool:
    """Whether to call `found` to get the app. Async functions and `*args` objects are apps."""
    if not _takes(found, 0) or inspect.iscoroutinefunction(found):
        return False
    return inspect.isroutine(found) or inspect.isclass(found) or not _takes(found, 3)


def _takes(function: Any, count: int) -> bool:
    """Whether the function can be called with that many arguments."""
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # A compiled function may have no signature. Assume that it is an ASGI app.
        return count == 3
    return True
