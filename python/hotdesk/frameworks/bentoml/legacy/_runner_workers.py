"""How many workers BentoML would give each runner, and what share of the machine that makes each.

BentoML starts every runner's workers on the first GPUs, whoever else is there. Shares cannot
overlap, so runners that would have had the same GPUs split them evenly.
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
    """What one runner gets."""

    workers: int
    devices: frozenset[str] = frozenset()  # That BentoML would spread them over.
    gpus: float = 0  # For each.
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

    wish = next((resources[key] for key in resources if GPU in str(key)), 0)
    if GPU in kind.SUPPORTED_RESOURCES and (devices := _devices(runner.name, wish)):
        gpus = 1 / math.ceil(per_resource) if per_resource >= 1 else round(1 / per_resource)
        workers = math.ceil(len(devices) * per_resource)
        return Allotment(workers=workers, devices=devices, gpus=gpus)

    cores = math.ceil(_private.cores(resources.get("cpu") or "system"))
    if kind.SUPPORTS_CPU_MULTI_THREADING:
        workers = math.ceil(per_resource)
        # BentoML gives each of them all the cores, and has them fight.
        threads = cores if resources.get("cpu", "system") != "system" else max(cores // workers, 1)
    else:
        workers, threads = math.ceil(cores * per_resource), 1
    return Allotment(workers=workers, cpus=threads, env={"BENTOML_NUM_THREAD": str(threads)})


def _devices(runner: str, wish: Any) -> frozenset[str]:
    if isinstance(wish, list):
        if sorted(map(str, wish)) != sorted(map(str, range(len(wish)))):
            warn(
                f"{runner} asks for the GPUs {wish}, and gets as many, of hotdesk's choice. "
                "To keep hotdesk off a GPU, set CUDA_VISIBLE_DEVICES"
            )
        return frozenset(map(str, wish))
    try:
        return frozenset(map(str, range(host.gpu_count if wish == "system" else int(wish or 0))))
    except (TypeError, ValueError):
        raise UserError(
            f"the {GPU} of {runner} must be a count, a list of indices or system, not {wish!r}"
        ) from None


def _by_own_strategy(runner: Any) -> Allotment:
    """Of the workers' environments, only what they have in common can be kept."""
    each = [dict(env) for env in runner.scheduled_worker_env_map.values()]
    seen = [set(str(env.pop("CUDA_VISIBLE_DEVICES", "")).split(",")) - {"", "-1"} for env in each]
    if any(env != each[0] for env in each):
        raise UserError(
            f"the strategy of {runner.name} gives its workers different environments, and hotdesk "
            "can vary only their GPUs. Use bentoml.server_context.worker_index in the runnable"
        )
    devices = frozenset().union(*seen)
    most = max(map(len, seen), default=0)
    crowd = max((sum(device in own for own in seen) for device in devices), default=1)
    return Allotment(
        workers=len(each),
        devices=devices,
        gpus=most if most > 1 else most / crowd,
        env={name: str(value) for env in each[:1] for name, value in env.items()},
    )
