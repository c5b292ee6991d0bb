"""Keeps common libraries in a state that survives a fork. Make one before the user's import."""

import ctypes
import os
from typing import Any

from hotdesk.base.import_hooks import after_import
from hotdesk.worker import _mappings
from hotdesk.worker.template import _audit, _cuda_queries, _random_state

_OMP_PAUSE_HARD = 2
_TOKENIZERS = "TOKENIZERS_PARALLELISM"
_OFF = "False"  # Spelt unlike the "false" that users set, so that theirs can be told from ours.


class ForkSafety:
    def __init__(self) -> None:
        self.seeds = _random_state.Seeds()
        _cuda_queries.divert()
        after_import("tqdm.std", _keep_tqdm_private)

    def expect_users_code(self) -> None:
        """Prepares for an import or a constructor that replicas are to share."""
        # A tokenizer that has run in parallel is serial after a fork, or hangs.
        os.environ.setdefault(_TOKENIZERS, _OFF)

    def prepare(self) -> None:
        """Stops the thread pools that can restart by themselves. Call it before the audit."""
        self.seeds.before_forks()
        if _audit.count_threads() == 1:
            return
        for path in _mappings.loaded_libraries("libgomp", "libomp", "libiomp"):
            pause = getattr(ctypes.CDLL(path), "omp_pause_resource_all", None)
            if pause:
                pause(_OMP_PAUSE_HARD)
        for path in _mappings.loaded_libraries("libopenblas", "libscipy_openblas"):
            # What OpenBLAS itself calls before a fork.
            shutdown = getattr(ctypes.CDLL(path), "blas_thread_shutdown_", None)
            if shutdown:
                shutdown()

    def release(self) -> None:
        """Undoes these precautions in a replica, before any more of the user's code."""
        if os.environ.get(_TOKENIZERS) == _OFF:
            del os.environ[_TOKENIZERS]
        self.seeds.stop_watching()
        _cuda_queries.stop_diverting()


def _keep_tqdm_private(std: Any) -> None:
    """Disables tqdm's monitor thread, and a semaphore that a killed replica could leave locked."""
    std.tqdm.monitor_interval = 0
    std.TqdmDefaultWriteLock.mp_lock = None
