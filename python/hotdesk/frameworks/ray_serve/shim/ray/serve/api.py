"""The functions of `ray.serve`. As in Ray, `deployment` hides a submodule, imported first."""

from hotdesk.frameworks.ray_serve.api._context import get_replica_context
from hotdesk.frameworks.ray_serve.api._deployment import deployment
from hotdesk.frameworks.ray_serve.api._multiplexing import get_multiplexed_model_id, multiplexed
from hotdesk.frameworks.ray_serve.control._session import (
    RunTarget,
    delete,
    get_app_handle,
    get_deployment_handle,
    run,
    run_many,
    start,
    status,
)
from hotdesk.frameworks.ray_serve.control._session import stop as shutdown
from hotdesk.frameworks.ray_serve.control._session import stop_async as shutdown_async
from hotdesk.frameworks.ray_serve.legacy import _methods
from hotdesk.frameworks.ray_serve.legacy._methods import get_deployment, list_deployments
from hotdesk.frameworks.ray_serve.replica._ingress import ingress

from .deployment import Application, Deployment

_methods.install()
