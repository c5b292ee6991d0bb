"""A machine with simulated GPUs. simgpu/machine.h lists the settings.

with SimulatedGpus([4096, 4096], checkpoint="hangs") as gpus:
    project.write("toy_gpu.py", TOY_GPU)
    server = project.serve("main:app", env=gpus.env)
"""

import fcntl
import functools
import os
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import is_alive

CONTEXT_MIB = 300  # What a process pays on each device before it allocates anything.

# A module for apps under test: what a model does with a GPU.
TOY_GPU = """
import ctypes

_cuda = ctypes.CDLL("libcuda.so.1")


def _check(result):
    if result:
        raise RuntimeError(f"CUDA error {result}")


def device_count():
    count = ctypes.c_int()
    return 0 if _cuda.cuInit(0) or _cuda.cuDeviceGetCount(ctypes.byref(count)) else count.value


def load_weights(mebibytes, device=0):
    _check(_cuda.cuInit(0))
    _check(_cuda.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), device))
    _check(_cuda.cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(mebibytes << 20)))


def free(mebibytes):
    _check(_cuda.cuMemFree_v2(ctypes.c_uint64(mebibytes << 20)))


def run_kernel(seconds):
    _check(_cuda.simgpu_run_kernel(int(seconds * 1e6)))


def break_context():
    _check(_cuda.simgpu_break_context())
"""

# The start of `struct machine`.
_COUNTERS = struct.Struct("6Q")
_PROCESS = struct.Struct("4i65Q")
_PROCESSES_MAX = 128
_CHECKPOINTED = 2


@functools.cache
def _build():
    folder = tempfile.TemporaryDirectory(prefix="simgpu-")
    sources = sorted(Path(__file__).with_suffix("").glob("*.c"))
    flags = ["-O1", "-D_GNU_SOURCE", "-shared", "-fPIC", "-fvisibility=hidden", "-pthread"]
    subprocess.run(["cc", *flags, *sources, "-o", f"{folder.name}/libcuda.so.1"], check=True)
    Path(folder.name, "libnvidia-ml.so.1").symlink_to("libcuda.so.1")
    return folder


class SimulatedGpus:
    """Devices of the given sizes, which any process that is given `env` sees."""

    def __init__(self, mebibytes, **settings):
        # A server that outlives this object may still be writing there.
        self._scratch = tempfile.TemporaryDirectory(prefix="simgpu-", ignore_cleanup_errors=True)
        self._state = Path(self._scratch.name, "state")
        self._state.write_bytes(bytes(_COUNTERS.size + _PROCESSES_MAX * _PROCESS.size))
        self._foreigners = []
        self.env = {
            "LD_LIBRARY_PATH": _build().name,
            "SIMGPU_STATE": str(self._state),
            "SIMGPU_DEVICES": ",".join(map(str, mebibytes)),
        }
        self.set(**settings)

    @staticmethod
    def uuid(device):
        return f"GPU-5111c0d{device % 10}-000{device // 10}-4000-8000-000000000000"

    def set(self, **settings):
        """Changes settings, such as `nvml="hangs"`, for running processes too."""
        for name, value in settings.items():
            draft = self._state.with_suffix(".draft")
            draft.write_text(str(value))
            draft.replace(self._state.with_suffix(f".{name.upper()}"))

    def counters(self):
        names = "checkpoints", "restores", "probes", "out_of_memory", "kernels", "locks_timed_out"
        return dict(zip(names, _COUNTERS.unpack_from(self._read()), strict=True))

    def processes(self, device=0):
        """The MiB that each pid holds on a device, its context included."""
        return {
            pid: sizes[device] >> 20
            for pid, state, sizes in self._living()
            if sizes[device] and state != _CHECKPOINTED
        }

    def parked(self):
        return {pid for pid, state, _ in self._living() if state == _CHECKPOINTED}

    def occupy(self, mebibytes, device=0):
        """Starts another program that holds this much in all, and returns its `Popen`."""
        code = f"{TOY_GPU}\nload_weights({mebibytes - CONTEXT_MIB})\nprint(flush=True)\ninput()"
        process = subprocess.Popen(
            [sys.executable, "-c", code],
            env={**os.environ, **self.env, "CUDA_VISIBLE_DEVICES": self.uuid(device)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self._foreigners.append(process)
        assert process.stdout.readline(), f"there is no room for {mebibytes} MiB"
        return process

    def _read(self):
        with self._state.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            return file.read()

    def _living(self):
        table = self._read()[_COUNTERS.size :][: _PROCESSES_MAX * _PROCESS.size]
        for pid, state, _, _, *sizes in _PROCESS.iter_unpack(table):
            if pid and is_alive(pid):
                yield pid, state, sizes

    def __enter__(self):
        return self

    def __exit__(self, *_):
        """Ends the other programs. The state stays for as long as this object does."""
        for process in self._foreigners:
            process.kill()
            process.communicate()
