"""Queries the CUDA driver, torch and CuPy about this process's GPUs, but never initialises them."""

import contextlib
import ctypes
import gc
import os
import sys
from typing import Any

from hotdesk.worker._gpu_errors import FATAL_CODES

_driver: ctypes.CDLL | None = None


def peak_bytes() -> int:
    """Returns torch's peak on any one device. The driver's figure would miss a brief peak."""
    if not (cuda := torch_cuda()):
        return 0
    return max(map(cuda.max_memory_reserved, range(cuda.device_count())), default=0)


def reset_peak() -> None:
    if cuda := torch_cuda():
        with contextlib.suppress(AttributeError):  # `torch` may be a stub that lacks these.
            for device in range(cuda.device_count()):
                cuda.reset_peak_memory_stats(device)


def empty_caches() -> None:
    """Frees cached GPU memory, which a park would otherwise copy to host memory."""
    cuda = torch_cuda()
    cupy = sys.modules.get("cupy") if _count_devices() else None
    if cuda or cupy:
        gc.collect()  # A tensor in a reference cycle keeps its block.
    if cuda:
        cuda.empty_cache()
    if cupy:
        cupy.get_default_memory_pool().free_all_blocks()


def skip_housekeeping() -> None:
    """Disables torch's clean-up calls, which would block in a parked replica's shutdown code."""
    if cuda := torch_cuda():
        cuda.empty_cache = cuda.ipc_collect = cuda.synchronize = lambda *_, **__: None


def has_fatal_error() -> bool | None:
    """Whether a context has an error that only a new process can clear. None if that is unknown."""
    try:  # cuStreamQuery returns the default stream's status, without waiting.
        results = [_in_context(i, "cuStreamQuery", None) for i in range(_count_devices())]
    except AttributeError:  # A stub libcuda may lack one of these functions.
        return None
    return not FATAL_CODES.isdisjoint(results) if any(r is not None for r in results) else None


def create_stream() -> int | None:
    """Returns a blocking stream, if the process sees one device and has a context on it."""
    stream = ctypes.c_void_p()
    if _count_devices() == 1:
        _in_context(0, "cuStreamCreate", ctypes.byref(stream), 0)
    return stream.value


def torch_cuda() -> Any:
    """Returns `torch.cuda`, or None until torch has started CUDA."""
    cuda = sys.modules.get("torch.cuda")
    # Another thread may be halfway through importing it.
    return cuda if getattr(cuda, "_initialized", False) else None


def _count_devices() -> int:
    """Returns 0 until the user's code has initialised the driver."""
    global _driver
    try:
        _driver = _driver or ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return 0
    count = ctypes.c_int()
    return 0 if _driver.cuDeviceGetCount(ctypes.byref(count)) else count.value


def _in_context(ordinal: int, function: str, *arguments: object) -> int | None:
    """Calls the driver in a device's context. Returns the CUresult, or None with no context."""
    assert _driver
    device, flags, is_active = ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
    context = ctypes.c_void_p()

    _driver.cuDeviceGet(ctypes.byref(device), ordinal)
    _driver.cuDevicePrimaryCtxGetState(device, ctypes.byref(flags), ctypes.byref(is_active))
    if not is_active:  # Retaining the context would create it.
        return None
    result = int(_driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device))
    if result:
        return result
    result = int(_driver.cuCtxPushCurrent_v2(context))
    if not result:
        result = int(getattr(_driver, function)(*arguments))
        _driver.cuCtxPopCurrent_v2(ctypes.byref(context))
    _driver.cuDevicePrimaryCtxRelease_v2(device)
    return result
