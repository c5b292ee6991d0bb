"""What Ray calls resources: the machine's, and the part of them that this replica was given."""

import ctypes
import functools
import os

from hotdesk.frameworks.ray_serve.api import _context
from hotdesk.frameworks.ray_serve.control._session import session


def get_gpu_ids() -> list[int | str]:
    """Returns integers, as Ray does, or strings if the server had CUDA_VISIBLE_DEVICES set."""
    if not session.is_in_server:  # A script is assigned no GPU, even if it can see some.
        return []
    visible = _split(os.environ.get("CUDA_VISIBLE_DEVICES", ""))
    as_integers = session.machine_gpus is None
    return [int(gpu) if as_integers and gpu.isdecimal() else gpu for gpu in visible]


def assigned_resources() -> dict[str, float]:
    context = _context.current()
    resources = dict(context.resources) if context else {}
    if not get_gpu_ids():  # It may have asked for a GPU, and been started with --no-gpu.
        resources.pop("GPU", None)
    return _present(resources)


def cluster_resources() -> dict[str, float]:
    gpus = _count_gpus()
    if session.machine_gpus is not None:
        gpus = min(gpus, len(_split(session.machine_gpus)))
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return _present({"CPU": len(os.sched_getaffinity(0)), "GPU": gpus, "memory": memory})


def available_resources() -> dict[str, float]:
    """Returns the machine's resources less this replica's. Others give theirs up on demand."""
    ours = assigned_resources()
    return _present({name: all_ - ours.get(name, 0) for name, all_ in cluster_resources().items()})


def _present(resources: dict[str, float]) -> dict[str, float]:
    """Drops the resources whose amount is zero, as Ray does."""
    return {name: float(amount) for name, amount in resources.items() if amount > 0}


def _split(devices: str) -> list[str]:
    """Splits CUDA_VISIBLE_DEVICES. As in CUDA, an empty or negative entry ends the list."""
    names = [*(name.strip() for name in devices.split(",")), ""]
    return names[: next(i for i, name in enumerate(names) if not name or name.startswith("-"))]


@functools.cache
def _count_gpus() -> int:
    """Counts GPUs through NVML, which ignores CUDA_VISIBLE_DEVICES and does not initialise CUDA."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return 0
    count = ctypes.c_uint()
    if nvml.nvmlInit_v2() == 0:
        nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
        nvml.nvmlShutdown()
    return count.value
