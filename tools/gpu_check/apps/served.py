"""A model behind Ray Serve's interface. It answers with who it is and what it computed."""

import ctypes
import importlib
import os
import time
import uuid
from typing import Any

import ray
from ray import serve
from starlette.requests import Request


class Served:
    def __init__(self, module: str, load_s: float, options: dict[str, Any]) -> None:
        # Seeded weights appear at once. Real ones are read or fetched, and parking saves that.
        time.sleep(load_s)
        self._model = importlib.import_module(module).Model(**options)

    def __call__(self, request: Request) -> dict[str, Any]:
        if "ruin" not in request.query_params:
            return {
                "pid": os.getpid(),
                "mask": ray.get_gpu_ids(),
                "gpus": _visible_gpus(),
                "digest": self._model.digest(),
            }
        try:
            self._model.ruin()
        except RuntimeError as error:
            return {"swallowed": str(error).splitlines()[0]}
        return {"swallowed": None}


def _visible_gpus() -> list[str]:
    """As CUDA has them in this process, whatever the environment says by now."""
    if not ray.get_gpu_ids():
        return []
    cuda, count, names = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), []
    cuda.cuDeviceGetCount(ctypes.byref(count))
    for ordinal in range(count.value):
        device, name = ctypes.c_int(), ctypes.create_string_buffer(16)
        cuda.cuDeviceGet(ctypes.byref(device), ordinal)
        cuda.cuDeviceGetUuid_v2(name, device)
        names.append(f"GPU-{uuid.UUID(bytes=name.raw)}")
    return names


def build(arguments: dict[str, Any]) -> Any:
    module, load_s = arguments.pop("module"), arguments.pop("load_s")
    return serve.deployment(Served).bind(module, load_s, arguments)
