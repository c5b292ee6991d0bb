"""Keeps common libraries fork-safe. Create a `ForkSafety` before the user's import."""

import ctypes
import functools
import gc
import os
from collections.abc import Callable
from typing import Any

from hotdesk.base.import_hooks import after_import
from hotdesk.worker import _mappings
from hotdesk.worker.template import _audit, _random_state

_OMP_PAUSE_HARD = 2
_TOKENIZERS = "TOKENIZERS_PARALLELISM"
_OFF = "False"  # Spelt unlike the "false" that users set, so that theirs can be told from ours.


class ForkSafety:
    def __init__(self) -> None:
        self.seeds = _random_state.Seeds()
        self._files = _audit.open_files()
        self._is_released = False
        self._gpu_count_caches: list[Any] = []
        after_import("torch.cuda", self._divert_gpu_counts)
        after_import("tqdm.std", _keep_tqdm_private)

    def expect_users_code(self) -> None:
        """Prepares for an import or a constructor that replicas are to share."""
        # Disable parallelism: a tokenizer that has used it is serial after a fork, or hangs.
        os.environ.setdefault(_TOKENIZERS, _OFF)

    def find_blocker(self, *, asks_torch: bool) -> str | None:
        """Prepares the process to fork, and returns the result of the audit."""
        self.seeds.before_forks()
        if _audit.count_threads() > 1:
            _stop_thread_pools()
        # Freeze, since a collection writes to each object, and so makes a fork copy its page.
        gc.freeze()
        return _audit.find_fork_blocker(self._files, asks_torch=asks_torch)

    def release(self) -> None:
        """Undoes the precautions for forking. Call it in a replica, before any more user code."""
        if os.environ.get(_TOKENIZERS) == _OFF:
            del os.environ[_TOKENIZERS]
        self.seeds.stop_watching()
        self._is_released = True
        for cache in self._gpu_count_caches:  # A replica's GPUs may not be the template's.
            cache.cache_clear()

    def _divert_gpu_counts(self, cuda: Any) -> None:
        """Has torch count GPUs in a throwaway fork, since counting initialises the driver.

        PYTORCH_NVML_BASED_CUDA_CHECK would be quicker, but it leaves NVML's descriptors open, and
        says yes where the driver is too old for torch.
        """
        driver = getattr(getattr(cuda, "torch", None), "_C", None)
        for owner, name in (driver, "_cuda_getDeviceCount"), (cuda, "_device_count_nvml"):
            if count := getattr(owner, name, None):
                setattr(owner, name, self._diverted(count))
        # Before 2.3, torch caches the GPU count for good, so `release` must clear that cache.
        if hasattr(getattr(cuda, "device_count", None), "cache_clear"):
            self._gpu_count_caches.append(cuda.device_count)

    def _diverted(self, count: Callable[[], int]) -> Callable[[], int]:
        ask = functools.cache(lambda _visible_gpus: _audit.ask_in_fork(count))

        @functools.wraps(count)
        def diverted() -> int:
            if self._is_released or _audit.uses_cuda():
                return count()
            answer = ask(os.environ.get("CUDA_VISIBLE_DEVICES"))
            return count() if answer is None else answer

        return diverted


def _stop_thread_pools() -> None:
    """Stops OpenMP's and OpenBLAS's pools, which restart by themselves in each replica."""
    for path in _mappings.loaded_libraries("libgomp", "libomp", "libiomp"):
        if pause := getattr(ctypes.CDLL(path), "omp_pause_resource_all", None):
            pause(_OMP_PAUSE_HARD)
    for path in _mappings.loaded_libraries("libopenblas", "libscipy_openblas"):
        if shutdown := getattr(ctypes.CDLL(path), "blas_thread_shutdown_", None):
            shutdown()  # OpenBLAS itself calls this before a fork.


def _keep_tqdm_private(std: Any) -> None:
    """Disables tqdm's monitor thread, and a semaphore that a killed replica could leave locked."""
    std.tqdm.monitor_interval = 0
    std.TqdmDefaultWriteLock.mp_lock = None
