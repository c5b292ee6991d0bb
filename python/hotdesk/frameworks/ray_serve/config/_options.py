"""Options of deployments and of HTTP: their checks, and how later ones override earlier ones."""

import json
from typing import Any

from hotdesk import spec
from hotdesk.config.checks import (
    Given,
    Invalid,
    Table,
    anything,
    boolean,
    either,
    error_at,
    gpu_count,
    list_of,
    mapping,
    number,
    one_of,
    route_prefix,
    size,
    text,
    whole,
)
from hotdesk.frameworks.ray_serve.config import _runtime_env
from hotdesk.frameworks.ray_serve.config._plan import Options

DEFAULTS: Options = {
    "num_replicas": 1,
    "max_ongoing_requests": 5,
    "max_queued_requests": -1,
    "graceful_shutdown_timeout_s": 20.0,
    "health_check_period_s": 10.0,
    "health_check_timeout_s": 30.0,
    "max_constructor_retry_count": 20,
}
AUTO_MAX_REPLICAS = 100

LOG_LEVELS = {"NOTSET": 0, "DEBUG": 10, "INFO": 20, "WARNING": 30, "ERROR": 40, "CRITICAL": 50}
LOG_RECORD_ATTRIBUTES = (
    *("args", "asctime", "created", "exc_info", "exc_text", "filename", "funcName", "levelname"),
    *("levelno", "lineno", "message", "module", "msecs", "msg", "name", "pathname", "process"),
    *("processName", "relativeCreated", "stack_info", "taskName", "thread", "threadName"),
)

_POSITIVE = number(above=True)


def _log_level(value: Any) -> str:
    aliases = {"WARN": "WARNING", "FATAL": "CRITICAL"}
    aliases.update({str(level): name for name, level in LOG_LEVELS.items()})
    return str(one_of(*LOG_LEVELS)(aliases.get(str(value).upper(), value)))


def _user_config(value: Any) -> Any:
    try:
        json.dumps(None if isinstance(value, bytes) else value)
    except (TypeError, ValueError):
        raise Invalid("something that JSON can hold") from None
    return value


def _check_counts(given: Given, options: Options) -> None:
    count, scaling = options.get("num_replicas"), options.get("autoscaling_config")
    if scaling is None:
        return
    if isinstance(count, int):
        raise error_at(
            given,
            "num_replicas",
            "num_replicas and autoscaling_config exclude each other. Remove one, or set "
            "num_replicas to auto",
        )
    least = scaling.get("min_replicas", 1)
    most = scaling.get("max_replicas", AUTO_MAX_REPLICAS if count == "auto" else 1)
    if most < least:
        problem = f"max_replicas is {most}, but must be at least min_replicas, which is {least}"
    elif not least <= (initial := scaling.get("initial_replicas", least)) <= most:
        problem = f"initial_replicas is {initial}, but must be from {least} to {most}"
    else:
        return
    raise error_at(given, "autoscaling_config", problem)


AUTOSCALING = Table(
    {
        "min_replicas": whole(0, spec.REPLICAS_MAX),
        "initial_replicas": whole(0, spec.REPLICAS_MAX),
        "max_replicas": whole(1),
        "target_ongoing_requests": _POSITIVE,
        "metrics_interval_s": _POSITIVE,
        "look_back_period_s": _POSITIVE,
        "smoothing_factor": _POSITIVE,
        "upscale_smoothing_factor": _POSITIVE,
        "downscale_smoothing_factor": _POSITIVE,
        "upscaling_factor": _POSITIVE,
        "downscaling_factor": _POSITIVE,
        "upscale_delay_s": number(),
        "downscale_delay_s": number(),
        "downscale_to_zero_delay_s": number(),
        "aggregation_function": one_of("mean", "max", "min"),
        "policy": anything,
        "_serialized_policy_def": anything,
    },
    renamed={
        "target_num_ongoing_requests_per_replica": "target_ongoing_requests",
        "_policy": "policy",
    },
    tolerant=True,
)

LOGGING = Table(
    {
        "encoding": one_of("TEXT", "JSON"),
        "log_level": _log_level,
        "logs_dir": text,
        "enable_access_log": boolean,
        "additional_log_standard_attrs": list_of(one_of(*LOG_RECORD_ATTRIBUTES)),
    }
)

TLS_KEYS = "ssl_keyfile", "ssl_certfile", "ssl_keyfile_password", "ssl_ca_certs"

PORT = whole(0, 65535)
NO_PROXY = "Disabled", "NoServer"  # Values of proxy_location.


def _root_path(value: Any) -> str:
    if not isinstance(value, str):
        raise Invalid("a path")
    return route_prefix(f"/{value.strip('/')}").rstrip("/")


HTTP = Table(
    {
        "host": text,
        "port": PORT,
        "root_path": _root_path,
        "request_timeout_s": number(-1),
        "keep_alive_timeout_s": number(),
        **dict.fromkeys(TLS_KEYS, text),
    }
)

_ACTOR = Table(
    {
        "num_cpus": number(),
        "num_gpus": gpu_count,
        "memory": size(0, "2GB"),
        "object_store_memory": number(),
        "resources": mapping,
        "accelerator_type": text,
        "runtime_env": _runtime_env.TABLE,
        "label_selector": mapping,
        "fallback_strategy": list_of(mapping),
    }
)

DEPLOYMENT = Table(
    {
        "name": text,
        "version": text,
        "prev_version": text,
        "num_replicas": either("auto", whole(1, spec.REPLICAS_MAX)),
        "route_prefix": route_prefix,
        "ray_actor_options": _ACTOR,
        "user_config": _user_config,
        "max_ongoing_requests": whole(1),
        "max_queued_requests": either(-1, whole(1)),
        "autoscaling_config": AUTOSCALING,
        "graceful_shutdown_wait_loop_s": number(),
        "graceful_shutdown_timeout_s": number(),
        "health_check_period_s": _POSITIVE,
        "health_check_timeout_s": _POSITIVE,
        "logging_config": LOGGING,
        "max_constructor_retry_count": whole(1),
        "max_replicas_per_node": whole(1),
        "placement_group_bundles": list_of(mapping),
        "placement_group_strategy": one_of("PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD"),
        "placement_group_bundle_label_selector": list_of(mapping),
        "request_router_config": anything,
        "is_driver_deployment": boolean,
    },
    renamed={
        "max_concurrent_queries": "max_ongoing_requests",
        "_autoscaling_config": "autoscaling_config",
        "_graceful_shutdown_wait_loop_s": "graceful_shutdown_wait_loop_s",
        "_graceful_shutdown_timeout_s": "graceful_shutdown_timeout_s",
        "_health_check_period_s": "health_check_period_s",
        "_health_check_timeout_s": "health_check_timeout_s",
    },
    nullable=("route_prefix", "user_config", "autoscaling_config"),
    rule=_check_counts,
)


def request_timeout_s(http: Options) -> float | None:
    """In Ray, zero or less means none."""
    seconds: float = http.get("request_timeout_s", 0)
    return seconds if seconds > 0 else None


def override(earlier: Options, later: Options) -> Options:
    """Option by option, so a nested one such as ray_actor_options is replaced whole."""
    options = {**earlier, **later}
    if options.get("num_replicas") == "auto":
        del options["num_replicas"]
        scaling = options.get("autoscaling_config") or {}
        options["autoscaling_config"] = {"max_replicas": AUTO_MAX_REPLICAS, **scaling}
    return options
