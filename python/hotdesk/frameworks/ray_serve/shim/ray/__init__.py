"""hotdesk's own `ray`: the little of Ray's core that Serve apps use.

Whatever is not here is simply absent, so a library that probes for it gets an ImportError.
"""

from hotdesk.frameworks.ray_serve.api._objects import ObjectRef, cancel, get, put, wait
from hotdesk.frameworks.ray_serve.config import _missing, _runtime_env
from hotdesk.frameworks.ray_serve.control._resources import (
    available_resources,
    cluster_resources,
    get_gpu_ids,
)
from hotdesk.frameworks.ray_serve.control._session import init, is_initialized, shutdown

from . import actor, exceptions, runtime_env, serve, util
from .runtime_context import get_runtime_context

__version__ = _runtime_env.RAY_VERSION

remote = _missing.refuser("@ray.remote", _missing.INSTEAD_OF_ACTORS)
get_actor = _missing.refuser("ray.get_actor()", _missing.INSTEAD_OF_ACTORS)
