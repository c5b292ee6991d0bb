"""Checks that two apps can take turns on one GPU: placement, park, wake, answers and times."""

import argparse
import contextlib
import importlib
import json
import os
import sys
import tempfile
import time
from pathlib import Path

from tools.gpu_check._nvml import Gpu
from tools.gpu_check._report import Failure
from tools.gpu_check._server import Server
from tools.gpu_check._story import APPS, Story

_ROOT = Path(__file__).resolve().parents[2]
_LIMIT_S = 540  # With time left to stop, in ten minutes.
_LOG_LINES = 60


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev gpu-check", description=__doc__)
    parser.add_argument(
        "--simulated", action="store_true", help="use a toy model on the tests' simulated driver"
    )
    parser.add_argument(
        "--load-seconds",
        type=float,
        metavar="S",
        help="added to each start, in place of reading weights (20; simulated, 1)",
    )
    options = parser.parse_args()
    if (load_s := options.load_seconds) is None:
        load_s = 1 if options.simulated else 20
    try:
        with contextlib.ExitStack() as stack:
            if options.simulated:
                gpu = Gpu(_simulate(stack))
                print(f"{gpu.name}, on the simulated driver\n", flush=True)
                _check(gpu, "toy_model", load_s, "Simulated times")
            else:
                gpu = Gpu("libnvidia-ml.so.1")
                print(f"{gpu.name}, driver {gpu.driver_version()}\n", flush=True)
                _check(gpu, "torch_model", load_s, "Times")
    except Failure as failure:
        print(f"FAIL  {failure}")
        return 1
    return 0


def _simulate(stack: contextlib.ExitStack) -> str:
    """Puts the simulated driver in the environment, and returns the path of its NVML."""
    sys.path.insert(0, str(_ROOT / "tests"))
    # The second GPU is chosen, so a replica that took the first would be noticed.
    gpus = stack.enter_context(importlib.import_module("simgpu").SimulatedGpus([2048, 4096]))
    os.environ.update(gpus.env)
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    return f"{gpus.env['LD_LIBRARY_PATH']}/libnvidia-ml.so.1"


def _check(gpu: Gpu, model: str, load_s: float, caption: str) -> None:
    # The server is given a number, so that any UUID in a replica's environment is its own doing.
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": str(gpu.index), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    idle_bytes = gpu.used_bytes()
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as folder:
        config = Path(folder, "hotdesk.yaml")
        config.write_text(json.dumps({"apps": [_app(name, model, load_s) for name in APPS]}))
        server = Server(config, env, time.monotonic() + _LIMIT_S)
        try:
            times = Story(server, gpu, idle_bytes).run()
        except Failure:
            print(
                "\nThe end of the server's log:", *server.log().splitlines()[-_LOG_LINES:], sep="\n"
            )
            raise
        finally:
            server.stop()
    print(f"\n{caption}, with {load_s:g} s added to each start in place of reading weights:\n")
    print(times)


def _app(name: str, model: str, load_s: float) -> dict[str, object]:
    return {
        "target": "tools.gpu_check.apps.served:build",
        "app_dir": str(_ROOT),
        "name": name,
        "route_prefix": f"/{name}",
        "args": {"module": f"tools.gpu_check.apps.{model}", "load_s": load_s, "kind": name},
        "min_replicas": 0,
        "num_gpus": 1,
    }


if __name__ == "__main__":
    sys.exit(main())
