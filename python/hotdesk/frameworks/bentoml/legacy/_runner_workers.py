"""Works out how many workers BentoML would give each runner, and each worker's GPUs and cores.

BentoML starts every runner's workers on the first GPUs, even if other runners are there. hotdesk's
GPU shares cannot overlap, so runners that would have had the same GPUs split them evenly.
"""

import math
from dataclasses import dataclass, field
from typing import Any

from hotdesk.base.errors import UserError, warn
from hotdesk.frameworks.bentoml.common import _describing, _private
from hotdesk.frameworks.bentoml.common._config import GPU
from hotdesk.worker.template import host


@dataclass(kw_only=True)
class Allotment:
    """One runner's workers and their resources."""

    workers: int
    devices: frozenset[str] = frozenset()  # The GPUs that BentoML would use.
    gpus: float = 0  # Per worker.
    cpus: float | None = None
    env: dict[str, str] = field(default_factory=dict)


def allot(runners: list[Any]) -> list[tuple[Any, Allotment]]:
    allotments = [
        _by_own_strategy(runner) if _private.has_own_strategy(runner) else _by_default(runner)
        for runner in runners
    ]
    asked = sum(len(each.devices) for each in allotments)
    distinct = len(frozenset().union(*(each.devices for each in allotments)))
    for allotment in allotments:
        if 0 < allotment.gpus <= 1:
            allotment.gpus = _describing.share(allotment.gpus * distinct / asked)
    return list(zip(runners, allotments, strict=True))


def _by_default(runner: Any) -> Allotment:
    resources = runner.resource_config
    if not isinstance(resources, dict):
        resources = {"cpu": "system", GPU: "system"}
    per_resource = getattr(runner, "workers_per_resource", 1)
    kind = runner.runnable_class

    want = next((resources[key] for key in resources if GPU in str(key)), 0)
    if GPU in kind.SUPPORTED_RESOURCES and (devices := _devices(runner.name, want)):
        gpus = 1 / math.ceil(per_resource) if per_resource >= 1 else round(1 / per_resource)
        workers = math.ceil(len(devices) * per_resource)
        return Allotment(workers=workers, devices=devices, gpus=gpus)

    cores = math.ceil(_private.cores(resources.get("cpu") or "system"))
    if kind.SUPPORTS_CPU_MULTI_THREADING:
        workers = math.ceil(per_resource)
        # BentoML gives every worker all the cores, which oversubscribes them.
        threads = cores if resources.get("cpu", "system") != "system" else max(cores // workers, 1)
    else:
        workers, threads = math.ceil(cores * per_resource), 1
    return Allotment(workers=workers, cpus=threads, env={"BENTOML_NUM_THREAD": str(threads)})


def _devices(runner: str, want: Any) -> frozenset[str]:
    if isinstance(want, list):
        if sorted(map(str, want)) != sorted(map(str, range(len(want)))):
            warn(
                f"{runner} asks for the GPUs {want}, and gets as many, of hotdesk's choice. "
                "To keep hotdesk off a GPU, set CUDA_VISIBLE_DEVICES"
            )
        return frozenset(map(str, want))
    try:
        return frozenset(map(str, range(host.gpu_count if want == "system" else int(want or 0))))
    except (TypeError, ValueError):
        raise UserError(
            f"the {GPU} of {runner} must be a count, a list of indices or system, not {want!r}"
        ) from None


def _by_own_strategy(runner: Any) -> Allotment:
    """Follows a custom Strategy, whose workers may differ only in their GPUs."""
    each = [dict(env) for env in runner.scheduled_worker_env_map.values()]
    seen = [set(str(env.pop("CUDA_VISIBLE_DEVICES", "")).split(",")) - {"", "-1"} for env in each]
    if any(env != each[0] for env in each):
        raise UserError(
            f"the strategy of {runner.name} gives its workers different environments, and hotdesk "
            "can vary only their GPUs. Use bentoml.server_context.worker_index in the runnable"
        )
    devices = frozenset().union(*seen)
    most = max(map(len, seen), default=0)
    sharers = max((sum(device in own for own in seen) for device in devices), default=1)
    return Allotment(
        workers=len(each),
        devices=devices,
        gpus=most if most > 1 else most / sharers,
        env={name: str(value) for env in each[:1] for name, value in env.items()},
    )
