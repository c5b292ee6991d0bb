"""The routes of an endpoint, as an ASGI app around whatever makes its predictions."""

import json
from collections.abc import Awaitable, Callable

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from hotdesk import spec
from hotdesk.base import errors
from hotdesk.frameworks.huggingface.common._media import BadRequest
from hotdesk.spec.adapter import AsgiApp, Receive, Scope, Send
from hotdesk.worker import requests

Predict = Callable[[Request, bytes], Awaitable[AsgiApp]]

# The container redirects a path with a trailing slash, and clients follow, so those are in use.
_PREDICT_PATHS = ["/", "/predict", "/predict/"]
_HEALTH_PATHS = ["/", "/health", "/health/"]

_PROBES = [spec.Probe(path=path, body="Ok") for path in _HEALTH_PATHS]
_PROBES.append(
    spec.Probe(path="/metrics", body="inf_batch_current_size inf_queue_size", kind="counts")
)


def describe(
    name: str,
    template: spec.Template,
    *,
    route_prefix: str,
    slots: int,
    target_ongoing_requests: int,
    is_handler: bool,
) -> spec.App:
    """A handler is the user's code, written for a container that runs each call once, in one
    process. A default pipeline has no side effects, so it may scale and its calls may be repeated.
    """
    deployment = spec.Deployment(
        name=name,
        template=template,
        lanes=[
            spec.Lane(slots=64),  # It keeps a 404 from waiting for the model.
            spec.Lane(slots=slots, paths=_PREDICT_PATHS, takes_turns=is_handler),
        ],
        scaling=spec.Scaling(
            min_replicas=1,
            max_replicas=1 if is_handler else spec.REPLICAS_MAX,
            raisable=True,
            target_ongoing_requests=target_ongoing_requests,
        ),
        takes_any_gpu=True,
        evictable=True,
        retries=int(not is_handler),
    )
    return spec.App(
        route_prefix=route_prefix,
        deployments=[deployment],
        probes=_PROBES,
        refuses_other_origins=True,
    )


class Endpoint:
    def __init__(self, predict: Predict) -> None:
        self._predict = predict

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"].removeprefix(scope["root_path"]) or "/"
        if scope["method"] == "POST" and path in _PREDICT_PATHS:
            request = Request(scope, receive)
            response = await self._predict(request, await request.body())
        else:
            response = _refuse_route(path)
        await response(scope, receive, send)


def failure(error: BaseException) -> Response:
    """Clients of an endpoint expect 400 whoever is at fault."""
    if not isinstance(error, BadRequest):
        errors.report(requests.current_id() or "-", error)
    body = json.dumps({"error": errors.text_of(error)}, separators=(",", ":"))
    return Response(body, 400, media_type="application/json")


def _refuse_route(path: str) -> Response:
    allowed = ["GET", "HEAD"] if path in _HEALTH_PATHS else []
    allowed += ["POST"] if path in _PREDICT_PATHS else []
    if not allowed:
        return PlainTextResponse("Not Found", 404)
    return PlainTextResponse("Method Not Allowed", 405, {"Allow": ", ".join(allowed)})
