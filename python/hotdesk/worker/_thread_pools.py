"""Resizes the thread pools of numeric libraries, as a replica's share of the cores changes.

Each library takes its first size from OMP_NUM_THREADS, which the core has set. If the user's code
chooses a size for any pool, all of them are left alone.
"""

import ctypes
import functools
import glob
import os
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from hotdesk.base.import_hooks import after_import, replacing
from hotdesk.worker import _mappings

_OURS = "OMP_NUM_THREADS", "RAYON_NUM_THREADS", "TF_NUM_INTRAOP_THREADS"
_USERS = "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"

# A library's file names, the functions that set and get its size, and whether each calling thread
# has a size of its own.
_LIBRARIES = (
    (("libgomp", "libomp", "libiomp"), "omp_set_num_threads", "omp_get_max_threads", True),
    (("libmkl_rt",), "MKL_Set_Num_Threads", "MKL_Get_Max_Threads", False),
    *(
        (
            ("libopenblas", "libscipy_openblas"),
            f"{prefix}openblas_set_num_threads{suffix}",
            f"{prefix}openblas_get_num_threads{suffix}",
            False,
        )
        for prefix in ("", "scipy_")
        for suffix in ("", "64_")
    ),
)


class _Pool(NamedTuple):
    resize: Callable[[int], object]
    size: Callable[[], int]
    is_per_thread: bool


_given = ""  # OMP_NUM_THREADS, as hotdesk last set it.
_torch_was_sized = False
_per_thread: list[Callable[[], object]] = []  # The latest resizes that each thread must repeat.
_thread = threading.local()
_lock = threading.Lock()


def watch() -> None:
    """Starts to notice whether the user chooses a size. Call it before the user's import."""
    global _given
    _given = os.environ.get(_OURS[0], "")
    after_import("torch", _watch_torch)


def resize(count: int) -> None:
    """Resizes the pools. Call it on each consumer's thread; others use `resize_for_thread`."""
    global _given, _per_thread
    with _lock:
        if str(count) != _given and not _user_has_chosen(pools := list(_find_pools())):
            # Set the variables too, for libraries not yet loaded and for child processes.
            os.environ.update({n: str(count) for n in _OURS if os.environ.get(n) == _given})
            _given = str(count)
            for pool in pools:
                pool.resize(count)
            _per_thread = [functools.partial(p.resize, count) for p in pools if p.is_per_thread]
    resize_for_thread()


def resize_for_thread() -> None:
    """Applies the latest size to the calling thread. Call it before running the user's code."""
    resizes = _per_thread
    if resizes and getattr(_thread, "applied", None) is not resizes and not _torch_was_sized:
        _thread.applied = resizes
        for each in resizes:
            each()


def _watch_torch(torch: Any) -> None:
    """Records a call of `set_num_threads`, since the user's choice may happen to equal ours."""
    if not (original := getattr(torch, "set_num_threads", None)):
        return

    @replacing(torch, "set_num_threads")
    def set_num_threads(count: int, /) -> None:
        global _torch_was_sized
        _torch_was_sized = True
        original(count)


def _find_pools() -> Iterator[_Pool]:
    loaded = _mappings.loaded_libraries("lib")
    for names, setter, getter, is_per_thread in _LIBRARIES:
        for path in loaded:
            if os.path.basename(path).startswith(names):
                library = ctypes.CDLL(path)
                if hasattr(library, setter):
                    yield _Pool(library[setter], library[getter], is_per_thread)
    if torch := sys.modules.get("torch._C"):
        yield _Pool(torch.set_num_threads, torch.get_num_threads, is_per_thread=True)


def _user_has_chosen(pools: list[_Pool]) -> bool:
    if _torch_was_sized or any(name in os.environ for name in _USERS):
        return True
    if not _given.isdecimal() or os.environ.get(_OURS[0]) != _given:
        return True
    # OpenBLAS takes no more than the processors that it may use, and MKL no more than the cores.
    siblings = glob.glob("/sys/devices/system/cpu/cpu*/topology/thread_siblings_list")
    caps = int(_given), len(os.sched_getaffinity(0)), len({Path(p).read_text() for p in siblings})
    untouched = {min(int(_given), cap) for cap in caps}
    return any(pool.size() not in untouched for pool in pools)
