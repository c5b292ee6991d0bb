"""A model behind Ray Serve's interface. It answers with who it is and what it computed."""

import ctypes
import os
import time
import uuid
from typing import Any

import ray
from ray import serve
from starlette.requests import Request

from tools.gpu_check.apps import simulated


class Served:
    def __init__(
        self, kind: Any, options: dict[str, Any], load_s: float, simulated_bytes: int | None
    ) -> None:
        # Seeded weights appear at once. Real ones are read or fetched, and parking saves that.
        time.sleep(load_s)
        self._is_simulated = simulated_bytes is not None
        if simulated_bytes is not None:
            simulated.allocate(simulated_bytes)
        self._model = kind(**options)

    def __call__(self, request: Request) -> Any:
        if manner := request.query_params.get("ruin"):
            return self._break_context(is_swallowed=manner == "swallowed")
        time.sleep(float(request.query_params.get("work_s", 0)))
        if self._is_simulated:
            simulated.run_kernel()
        return {
            "pid": os.getpid(),
            "uid": os.geteuid(),
            "gpu_ids": ray.get_gpu_ids(),
            "gpus": _visible_gpus(),
            "digest": self._model.digest(),
        }

    def _break_context(self, *, is_swallowed: bool) -> Any:
        try:
            if self._is_simulated:
                simulated.break_context()
            self._model.break_context()
        except RuntimeError as error:
            if not is_swallowed:
                raise
            return {"error": str(error).splitlines()[0]}
        return {"error": None}


def _visible_gpus() -> list[str]:
    """As CUDA has them in this process, whatever the environment says by now.

    There are none until the model has started CUDA.
    """
    cuda, count, names = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), []
    cuda.cuDeviceGetCount(ctypes.byref(count))
    for ordinal in range(count.value):
        device, name = ctypes.c_int(), ctypes.create_string_buffer(16)
        cuda.cuDeviceGet(ctypes.byref(device), ordinal)
        cuda.cuDeviceGetUuid_v2(name, device)
        names.append(f"GPU-{uuid.UUID(bytes=name.raw)}")
    return names


def bind(kind: Any, arguments: dict[str, Any]) -> Any:
    """`kind` is the model's class."""
    return serve.deployment(Served).bind(kind, **arguments)
