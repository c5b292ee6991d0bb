"""Looks for what a fork would break. It errs towards "yes", which costs only memory and time."""

import ctypes
import fcntl
import gc
import os
import stat
import sys
import threading
import time
from collections.abc import Iterator

from hotdesk.base import texts
from hotdesk.worker import _mappings, _native
from hotdesk.worker.template import _probe

_CUDA_ERROR_NOT_INITIALIZED = 3
_THREAD_EXIT_S = 0.1  # A thread that has been told to end takes a moment to leave /proc.


class Baseline:
    """What the process had before the user's import."""

    def __init__(self) -> None:
        self.files = set(_open_files())


def find_fork_blocker(baseline: Baseline, *, asks_torch: bool) -> str | None:
    """Returns words that complete "its import ...", or None if forking is safe.

    `asks_torch` adds a slow check, in a throwaway fork.
    """
    fork_blocker = "initialised CUDA" if uses_cuda() else _threads() or _children()
    if not fork_blocker and (_files(baseline) or _shared_memory()):
        # Perhaps only garbage holds them. Looking costs time, so it is not done otherwise.
        gc.unfreeze()
        gc.collect()
        gc.freeze()
        fork_blocker = _files(baseline) or _shared_memory()
    return texts.escaped(fork_blocker) if fork_blocker else _torch_refusal() if asks_torch else None


def count_threads() -> int:
    return len(os.listdir("/proc/self/task"))


def _open_files() -> Iterator[tuple[int, str]]:
    for name in os.listdir("/proc/self/fd"):
        try:
            yield int(name), os.readlink(f"/proc/self/fd/{name}")
        except FileNotFoundError:  # The listing's own descriptor.
            continue


def uses_cuda() -> bool:
    """Whether any library has initialised the driver."""
    for path in _mappings.loaded_libraries("libcuda.so"):
        count = ctypes.CDLL(path).cuDeviceGetCount(ctypes.byref(ctypes.c_int()))
        if count != _CUDA_ERROR_NOT_INITIALIZED:
            return True
    return False


def _torch_refusal() -> str | None:
    """After some calls that leave the driver alone, torch still denies CUDA to every fork."""
    cuda = sys.modules.get("torch.cuda")
    torch_c = sys.modules.get("torch._C")
    if not cuda or not (is_bad_fork := getattr(torch_c, "_cuda_isInBadFork", None)):
        return None
    # A fork that sees no GPU loses nothing.
    if _probe.ask(lambda: is_bad_fork() and cuda.device_count()) == 0:
        return None
    return "made torch refuse CUDA in a fork"


def _threads() -> str | None:
    for thread in threading.enumerate():
        if thread is not threading.main_thread():
            return f"left the thread {thread.name!r} running"
    deadline = time.monotonic() + _THREAD_EXIT_S
    while count_threads() > 1:
        if time.monotonic() > deadline:
            return "left a library's threads running"
        time.sleep(0.002)
    return None


def _children() -> str | None:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return None
    return "started a process"


def _files(baseline: Baseline) -> str | None:
    streams = {path for fd, path in baseline.files if fd in (1, 2)}
    for fd, path in _open_files():
        if fd == _native.WIRE_FD:  # Each fork is given its own.
            continue
        if (fd, path) in baseline.files or path in streams or _is_harmless(fd, path):
            continue
        if path.startswith("socket:"):
            return "left a socket open"
        if path.startswith("anon_inode:[eventpoll]"):
            return "made an event loop"
        return f"left {path} open"
    return None


def _is_harmless(fd: int, path: str) -> bool:
    """Whether forks can share a file: devices with no state, and logs that are only appended to."""
    if path in ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom"):
        return True
    flags = fcntl.fcntl(fd, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
    return stat.S_ISREG(os.fstat(fd).st_mode) and flags == os.O_WRONLY | os.O_APPEND


def _shared_memory() -> str | None:
    for permissions, path in _mappings.read():
        if permissions[1] == "w" and permissions[3] == "s":
            return f"mapped shared memory ({path})"
    return None
