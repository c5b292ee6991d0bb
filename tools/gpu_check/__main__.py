"""Checks that two apps can take turns on one GPU, and measures sharing it, and batching."""

import argparse
import contextlib
import importlib
import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from tools.gpu_check import _batching, _crowd, _pipelines
from tools.gpu_check._nvml import Gpu
from tools.gpu_check._report import Failure
from tools.gpu_check._server import Server
from tools.gpu_check._story import APPS, Story, stop_and_see_freed

_ROOT = Path(__file__).resolve().parents[2]
_LIMIT_S = 540
_BATCHING_LIMIT_S = 180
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
                _check_batching(gpu)
                _check_pipelines(gpu)
    except Failure as failure:
        print(f"FAIL  {failure}")
        return 1
    return 0


def _simulate(stack: contextlib.ExitStack) -> str:
    """Puts the simulated driver in the environment, and returns the path of its NVML."""
    sys.path.insert(0, str(_ROOT / "tests"))
    # The second GPU is chosen, so a replica that took the first would be noticed.
    gpus = stack.enter_context(importlib.import_module("simgpu").SimulatedGpus([2048, 15360]))
    os.environ.update(gpus.env)
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    return f"{gpus.env['LD_LIBRARY_PATH']}/libnvidia-ml.so.1"


def _check(gpu: Gpu, model: str, load_s: float, caption: str) -> None:
    idle_bytes, deadline = gpu.used_bytes(), time.monotonic() + _LIMIT_S
    apps = [_app(name, model, load_s) for name in APPS]
    with _serving(apps, gpu, deadline) as server:
        times = Story(server, gpu, idle_bytes).run()
    print(f"\n{caption}, with {load_s:g} s added to each start in place of reading weights:\n")
    print(times, end="\n\n", flush=True)

    runs = []
    for per_process in _crowd.PER_PROCESS:
        with _serving([_crowd_app(model, per_process)], gpu, deadline) as server:
            runs.append(_crowd.measure(server, gpu, idle_bytes, per_process))
            stop_and_see_freed(server, gpu, idle_bytes)
    table = _crowd.compare(runs)
    print(f"\n{_crowd.REPLICAS} replicas of a 500 MB model on {gpu.name}:\n\n{table}")


def _check_batching(gpu: Gpu) -> None:
    apps = _batching.apps(str(_ROOT), num_gpus=0.5)
    print()
    with _serving(apps, gpu, time.monotonic() + _BATCHING_LIMIT_S) as server:
        table = _batching.measure(server, rounds=1)
    print(f"\nA one-text handler of t5-small's shape on {gpu.name}, with auto_batch:\n\n{table}")


def _check_pipelines(gpu: Gpu) -> None:
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as folder:
        apps = _pipelines.apps(Path(folder), num_gpus=0.5)
        with _serving(apps, gpu, time.monotonic() + _BATCHING_LIMIT_S) as server:
            env = {**_environment(gpu), "BENCH_DEVICE": "cuda"}
            table = _pipelines.measure(server, Path(folder), env)
    print(f"\nhf: models with random weights on {gpu.name}:\n\n{table}")


def _environment(gpu: Gpu) -> dict[str, str]:
    """It has a number, so that any UUID in a replica's environment is the server's own doing."""
    return {**os.environ, "CUDA_VISIBLE_DEVICES": str(gpu.index), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


@contextlib.contextmanager
def _serving(apps: list[dict[str, object]], gpu: Gpu, deadline: float) -> Iterator[Server]:
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as folder:
        config = Path(folder, "hotdesk.yaml")
        config.write_text(json.dumps({"apps": apps}))
        server = Server(config, _environment(gpu), deadline)
        try:
            yield server
        except Failure:
            print(
                "\nThe end of the server's log:", *server.log().splitlines()[-_LOG_LINES:], sep="\n"
            )
            raise
        finally:
            server.stop()


def _served(name: str, model: str, **arguments: object) -> dict[str, object]:
    return {
        "target": "tools.gpu_check.apps.served:build",
        "app_dir": str(_ROOT),
        "name": name,
        "args": {"module": f"tools.gpu_check.apps.{model}", **arguments},
    }


def _app(name: str, model: str, load_s: float) -> dict[str, object]:
    served = _served(name, model, load_s=load_s, kind=name)
    return {**served, "route_prefix": f"/{name}", "min_replicas": 0, "num_gpus": 1}


def _crowd_app(model: str, per_process: int) -> dict[str, object]:
    return {
        **_served(_crowd.APP, model, load_s=0, kind="language", layers=10),
        "replicas": _crowd.REPLICAS,
        "replicas_per_process": per_process,
        "num_cpus": 0.3,
        "num_gpus": 0.1,
    }


if __name__ == "__main__":
    sys.exit(main())
