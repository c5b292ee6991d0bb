"""`DAGDriver`: the ingress of a graph, or of several by route."""

import pkgutil
from collections.abc import Callable
from typing import Any

from fastapi import Depends, FastAPI
from hotdesk.frameworks.ray_serve.api import _context
from hotdesk.frameworks.ray_serve.api._deployment import Application, Deployment
from hotdesk.frameworks.ray_serve.legacy import _dag
from hotdesk.frameworks.ray_serve.replica import _json
from hotdesk.frameworks.ray_serve.replica._ingress import ingress
from starlette.requests import Request
from starlette.responses import Response

from .http_adapters import starlette_request

__all__ = ["DAGDriver"]

_SCOPE_KEYS = (
    *("type", "method", "scheme", "path", "root_path", "query_string", "headers"),
    *("client", "server"),
)


def _app_of_this_replica() -> Any:
    return _context.get_replica_context().servable_object.app


@ingress(_app_of_this_replica)
class Driver:
    def __init__(self, dags: Any, http_adapter: Any = None) -> None:
        self.graphs = dags if isinstance(dags, dict) else {"/": dags}
        self.app = FastAPI()
        if isinstance(http_adapter, str):
            http_adapter = pkgutil.resolve_name(http_adapter)
        for route in self.graphs:
            endpoint = self._endpoint(route, Depends(http_adapter or starlette_request))
            self.app.get(route)(endpoint)
            self.app.post(route)(endpoint)

    def _endpoint(self, route: str, adapted: Any) -> Callable[..., Any]:
        async def predict(given: Any = adapted) -> Response:
            if isinstance(given, Request):
                given = _SentRequest(given, await given.body())
            result = await self.predict_with_route(route, given)
            if isinstance(result, Response):
                return result
            return Response(_json.encode(result), media_type="application/json")

        return predict

    async def predict(self, /, *args: Any, **kwargs: Any) -> Any:
        return await self.predict_with_route("/", *args, **kwargs)

    async def predict_with_route(self, route: str, /, *args: Any, **kwargs: Any) -> Any:
        if route not in self.graphs:
            raise _context.RayServeException(f"{route} is not one of {', '.join(self.graphs)}")
        return await _dag.run(self.graphs[route], args, kwargs)


class _SentRequest:
    """Carries a request to a callee, where it unpickles as a `Request` with its body read."""

    def __init__(self, request: Request, body: bytes) -> None:
        self._parts = {key: request.scope.get(key) for key in _SCOPE_KEYS}, body

    def __reduce__(self) -> Any:
        scope, body = self._parts
        return Request, (scope,), {"_body": body}


class _DriverDeployment(Deployment):
    def bind(self, /, *args: Any, **kwargs: Any) -> Application:
        args, kwargs = _dag.to_steps((args, kwargs))
        return super().bind(*args, **kwargs)


DAGDriver = _DriverDeployment(Driver).options(name="DAGDriver")
