"""Lets a template ask torch whether there are GPUs, and still fork.

The question initialises the driver, which no fork of the process could then use. So it is put to a
throwaway fork. PYTORCH_NVML_BASED_CUDA_CHECK would be quicker, but it leaves NVML's descriptors
open, and says yes where the driver is too old for torch.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

from hotdesk.base.import_hooks import after_import
from hotdesk.worker.template import _audit, _probe

_is_diverting = False
_caches: list[Any] = []


def divert() -> None:
    """Sends torch's queries to a throwaway fork. Call it before the user's import."""
    global _is_diverting
    _is_diverting = True
    after_import("torch.cuda", _wrap_torch)


def stop_diverting() -> None:
    """Restores torch's own queries in a replica, whose GPUs may not be the template's."""
    global _is_diverting
    _is_diverting = False
    for cache in _caches:
        cache.cache_clear()


def _wrap_torch(cuda: Any) -> None:
    driver = getattr(getattr(cuda, "torch", None), "_C", None)
    for owner, name in (driver, "_cuda_getDeviceCount"), (cuda, "_device_count_nvml"):
        if count := getattr(owner, name, None):
            setattr(owner, name, _diverted(count))
    # Before 2.3, torch keeps the first count for good.
    if hasattr(getattr(cuda, "device_count", None), "cache_clear"):
        _caches.append(cuda.device_count)


def _diverted(count: Callable[[], int]) -> Callable[[], int]:
    answers: dict[str | None, int | None] = {}

    @functools.wraps(count)
    def diverted() -> int:
        if not _is_diverting or _audit.uses_cuda():
            return count()
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        if visible not in answers:
            answers[visible] = _probe.ask(count)
        answer = answers[visible]
        return count() if answer is None else answer

    return diverted
