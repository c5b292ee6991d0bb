"""Keeps common libraries in a state that survives a fork. Make one before the user's import."""

import ctypes
import os
import random
import sys
from typing import Any

from hotdesk.worker import _audit
from hotdesk.worker._import_hooks import after_import

_OMP_PAUSE_HARD = 2
_TOKENIZERS = "TOKENIZERS_PARALLELISM"
_OFF = "False"  # Spelt unlike the "false" that users set, so that theirs can be told from ours.


class ForkSafety:
    def __init__(self) -> None:
        # A tokenizer that has run in parallel is serial after a fork, or hangs.
        os.environ.setdefault(_TOKENIZERS, _OFF)
        self._users_random_state: Any = None
        self._torch_seed: int | None = None
        self._random_was_seeded = False
        self._seed = random.seed
        random.seed = self._note_seed
        after_import("torch", self._note_torch_seed)
        after_import("tqdm.std", _keep_tqdm_private)

    def _note_seed(self, a: Any = None, version: int = 2) -> None:
        self._random_was_seeded = a is not None
        self._seed(a, version)

    def _note_torch_seed(self, torch: Any) -> None:
        if hasattr(torch, "default_generator"):
            self._torch_seed = torch.default_generator.initial_seed()

    def prepare(self) -> None:
        """After the import: stops the thread pools that can start again by themselves."""
        random.seed = self._seed
        if self._random_was_seeded:
            self._users_random_state = random.getstate()
        if _audit.count_threads() == 1:
            return
        for path in _audit.loaded_libraries("libgomp", "libomp", "libiomp"):
            pause = getattr(ctypes.CDLL(path), "omp_pause_resource_all", None)
            if pause:
                pause(_OMP_PAUSE_HARD)
        for path in _audit.loaded_libraries("libopenblas", "libscipy_openblas"):
            # What OpenBLAS itself calls before a fork.
            shutdown = getattr(ctypes.CDLL(path), "blas_thread_shutdown_", None)
            if shutdown:
                shutdown()

    def release(self, *, is_copy: bool) -> None:
        """In a replica, before its constructor."""
        if os.environ.get(_TOKENIZERS) == _OFF:
            del os.environ[_TOKENIZERS]
        if is_copy:
            self._reseed()

    def _reseed(self) -> None:
        """Each global generator ends up as in a fresh process: seeded if the user did so."""
        if self._users_random_state:
            random.setstate(self._users_random_state)  # Python has reseeded it.
        if legacy := sys.modules.get("numpy.random.mtrand"):
            # numpy.random.seed() drops the sequence that the generator was born with.
            bits = getattr(legacy._rand, "_bit_generator", None)
            if getattr(bits, "_seed_seq", None) is not None:
                legacy.seed()
        if self._torch_seed is not None:
            generator = sys.modules["torch"].default_generator
            if generator.initial_seed() == self._torch_seed:
                generator.seed()


def _keep_tqdm_private(std: Any) -> None:
    """No monitor thread, and no semaphore that a killed replica could leave locked for all."""
    std.tqdm.monitor_interval = 0
    std.TqdmDefaultWriteLock.mp_lock = None
