"""`ray.get_runtime_context()`. This machine is the one node, and a replica is an actor."""

import os

from hotdesk.frameworks.ray_serve.api import _context
from hotdesk.frameworks.ray_serve.control import _resources, _session
from hotdesk.worker import consumers


class RuntimeContext:
    namespace = "serve"
    was_current_actor_reconstructed = False

    def get_job_id(self) -> str:
        return "01000000"

    def get_node_id(self) -> str:
        return _session.node_id()

    def get_worker_id(self) -> str:
        return f"{os.getpid():056x}"

    def get_actor_id(self) -> str | None:
        return f"{consumers.index():016x}{os.getpid():016x}" if _context.current() else None

    def get_assigned_resources(self) -> dict[str, float]:
        return _resources.assigned_resources()

    def get_accelerator_ids(self) -> dict[str, list[str]]:
        return {"GPU": [str(gpu) for gpu in _resources.get_gpu_ids()]}


def get_runtime_context() -> RuntimeContext:
    return RuntimeContext()
