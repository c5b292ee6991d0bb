"""Where the code runs: a cluster of one node, this machine, with a process for an actor."""

import glob
import os

from hotdesk.frameworks.ray_serve import _context


class RuntimeContext:
    namespace = "serve"
    was_current_actor_reconstructed = False

    def get_job_id(self) -> str:
        return "01000000"

    def get_node_id(self) -> str:
        return os.uname().nodename.encode().hex()[:56].rjust(56, "0")

    def get_worker_id(self) -> str:
        return f"{os.getpid():056x}"

    def get_actor_id(self) -> str | None:
        return f"{os.getpid():032x}" if _context.current else None

    def get_assigned_resources(self) -> dict[str, float]:
        resources = _context.current.resources if _context.current else {}
        return {name: amount for name, amount in resources.items() if amount}

    def get_accelerator_ids(self) -> dict[str, list[str]]:
        return {"GPU": [str(gpu) for gpu in get_gpu_ids()]}


def get_runtime_context() -> RuntimeContext:
    return RuntimeContext()


def get_gpu_ids() -> list[int | str]:
    visible = filter(None, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(","))
    return [int(gpu) if gpu.isdecimal() else gpu for gpu in visible]


def cluster_resources() -> dict[str, float]:
    """Only the GPUs that this process may see count. As in Ray, what there is none of is absent."""
    is_limited = "CUDA_VISIBLE_DEVICES" in os.environ
    resources = {
        "CPU": len(os.sched_getaffinity(0)),
        "GPU": len(get_gpu_ids()) if is_limited else len(glob.glob("/dev/nvidia[0-9]*")),
        "memory": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
    }
    return {name: float(amount) for name, amount in resources.items() if amount}


available_resources = cluster_resources
