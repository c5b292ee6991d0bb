"""As in Ray, the function `serve.deployment` hides a module of that name, which is loaded first."""

from hotdesk.frameworks.ray_serve._context import get_replica_context
from hotdesk.frameworks.ray_serve._deployment import deployment
from hotdesk.frameworks.ray_serve._handles import get_app_handle, get_deployment_handle
from hotdesk.frameworks.ray_serve._ingress import ingress
from hotdesk.frameworks.ray_serve._multiplexing import get_multiplexed_model_id, multiplexed
from hotdesk.frameworks.ray_serve._session import run, start

from .deployment import Application, Deployment

__all__ = [
    "Application",
    "Deployment",
    "deployment",
    "get_app_handle",
    "get_deployment_handle",
    "get_multiplexed_model_id",
    "get_replica_context",
    "ingress",
    "multiplexed",
    "run",
    "start",
]
