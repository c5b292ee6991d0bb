"""A model for the simulated driver, which keeps accounts of memory and computes nothing."""

import ctypes

_LAYER_BYTES = 50 << 20
_KERNEL_US = 5000


class Model:
    def __init__(self, kind: str, layers: int = 10) -> None:
        self._kind = kind
        self._cuda = cuda = ctypes.CDLL("libcuda.so.1")
        _check(cuda.cuInit(0))
        _check(cuda.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0))
        size = ctypes.c_size_t(layers * _LAYER_BYTES)
        _check(cuda.cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), size))

    def digest(self) -> str:
        _check(self._cuda.simgpu_run_kernel(_KERNEL_US))
        return self._kind

    def ruin(self) -> None:
        _check(self._cuda.simgpu_ruin_context())
        self.digest()


def _check(result: int) -> None:
    if result:
        raise RuntimeError(f"CUDA error {result}")
