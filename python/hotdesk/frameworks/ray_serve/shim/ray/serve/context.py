"""The request's context is private in Ray, but apps read its id all the same."""

from dataclasses import dataclass

from hotdesk.frameworks.ray_serve.api import _context, _multiplexing
from hotdesk.frameworks.ray_serve.api._context import ReplicaContext
from hotdesk.worker import requests


@dataclass(frozen=True)
class _RequestContext:
    request_id: str
    app_name: str
    multiplexed_model_id: str


def _get_serve_request_context() -> _RequestContext:
    replica = _context.current()
    return _RequestContext(
        request_id=requests.current_id() or "",
        app_name=replica.app_name if replica else "",
        multiplexed_model_id=_multiplexing.get_multiplexed_model_id(),
    )
