"""The audit: looks for state that a fork would break, such as threads, sockets or CUDA.

In doubt it reports a blocker, since a false alarm costs only memory and time.
"""

import contextlib
import ctypes
import fcntl
import gc
import os
import select
import signal
import stat
import sys
import threading
import time
import warnings
from collections.abc import Callable

from hotdesk.base import texts
from hotdesk.worker import _mappings, _native

_CUDA_ERROR_NOT_INITIALIZED = 3
_THREAD_EXIT_S = 0.1  # A thread that has been told to end takes a moment to leave /proc.
_ANSWER_TIMEOUT_S = 60  # A fork of a process with threads can hang on a lock that one of them held.


def find_fork_blocker(baseline: dict[int, str], *, asks_torch: bool) -> str | None:
    """Returns words that complete "its import ...", or None if forking is safe.

    `baseline` is `open_files()` before any import. `asks_torch` adds a slow check.
    """
    fork_blocker = "initialised CUDA" if uses_cuda() else _threads() or _children()
    if not fork_blocker and (_files(baseline) or _shared_memory()):
        # Collect garbage, which may be all that holds them. It is slow, so it is done only here.
        gc.unfreeze()
        gc.collect()
        gc.freeze()
        fork_blocker = _files(baseline) or _shared_memory()
    return texts.escaped(fork_blocker) if fork_blocker else _torch_refusal() if asks_torch else None


def count_threads() -> int:
    return len(os.listdir("/proc/self/task"))


def open_files() -> dict[int, str]:
    files = {}
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):  # The listing's own descriptor.
            files[int(name)] = os.readlink(f"/proc/self/fd/{name}")
    return files


def ask_in_fork(question: Callable[[], int]) -> int | None:
    """Calls `question` in a throwaway fork. Returns None if that raises, dies or hangs."""
    reading, writing = os.pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # About forking with threads.
        child = os.fork()
    if not child:
        try:
            os.write(writing, b"%d" % question())
        finally:
            os._exit(0)
    os.close(writing)
    pipe = select.poll()
    pipe.register(reading, select.POLLIN)
    if pipe.poll(_ANSWER_TIMEOUT_S * 1000):
        answer = os.read(reading, 32)
    else:
        answer = b""
        os.kill(child, signal.SIGKILL)
    os.close(reading)
    with contextlib.suppress(ChildProcessError):  # The user's handler has reaped it.
        os.waitpid(child, 0)
    return int(answer) if answer else None


def uses_cuda() -> bool:
    """Whether any library has initialised the driver."""
    for path in _mappings.loaded_libraries("libcuda.so"):
        count = ctypes.CDLL(path).cuDeviceGetCount(ctypes.byref(ctypes.c_int()))
        if count != _CUDA_ERROR_NOT_INITIALIZED:
            return True
    return False


def _torch_refusal() -> str | None:
    """Reports whether torch denies CUDA to forks, as it can even with the driver uninitialised."""
    cuda = sys.modules.get("torch.cuda")
    torch_c = sys.modules.get("torch._C")
    if not cuda or not (is_bad_fork := getattr(torch_c, "_cuda_isInBadFork", None)):
        return None
    # A fork that sees no GPU loses nothing.
    if ask_in_fork(lambda: is_bad_fork() and cuda.device_count()) == 0:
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


def _files(baseline: dict[int, str]) -> str | None:
    streams = baseline.get(1), baseline.get(2)
    for fd, path in open_files().items():
        if fd == _native.WIRE_FD:  # Each fork is given its own.
            continue
        if baseline.get(fd) == path or path in streams or _is_harmless(fd, path):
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
