"""hotdesk's own `ray.serve`."""

from hotdesk.frameworks.ray_serve import _missing
from hotdesk.frameworks.ray_serve._session import stop_apps

from . import config, context, exceptions, handle, metrics, schema
from .api import (
    Application,
    Deployment,
    deployment,
    get_app_handle,
    get_deployment_handle,
    get_multiplexed_model_id,
    get_replica_context,
    ingress,
    multiplexed,
    run,
    start,
)
from .batching import batch
from .config import HTTPOptions

__all__ = [
    "Application",
    "Deployment",
    "HTTPOptions",
    "batch",
    "config",
    "context",
    "delete",
    "deployment",
    "exceptions",
    "get_app_handle",
    "get_deployment",
    "get_deployment_handle",
    "get_multiplexed_model_id",
    "get_replica_context",
    "handle",
    "ingress",
    "metrics",
    "multiplexed",
    "run",
    "run_many",
    "schema",
    "shutdown",
    "start",
    "status",
]

shutdown = delete = stop_apps

get_deployment = _missing.refuser("serve.get_deployment()", _missing.INSTEAD_OF_HANDLES)
run_many = _missing.refuser("serve.run_many()", "List the apps in a config file")
status = _missing.refuser("serve.status()", "Run `hotdesk status`")
