"""Does to the simulated driver what a model on the CPU would have done to a real one."""

import atexit
import ctypes
import time

_KERNEL_US = 1000
_EXIT_S = 1


def allocate(size: int) -> None:
    _call("cuInit", 0)
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(ctypes.c_void_p()), 0)
    _call("cuMemAlloc_v2", ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(size))


def run_kernel() -> None:
    _call("simgpu_run_kernel", _KERNEL_US)


def break_context() -> None:
    atexit.register(time.sleep, _EXIT_S)  # A real context takes a while to tear down.
    _call("simgpu_break_context", expected=700)


def _call(name: str, *arguments: object, expected: int = 0) -> None:
    if (result := ctypes.CDLL("libcuda.so.1")[name](*arguments)) != expected:
        raise RuntimeError(f"CUDA error {result}")
