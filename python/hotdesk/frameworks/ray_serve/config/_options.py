"""Options of deployments and of HTTP: their checks, and how later ones override earlier ones."""

import json
from typing import Any

from hotdesk import spec
from hotdesk.config import checks
from hotdesk.config.checks import Given, Invalid, Table, error_at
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

_POSITIVE = checks.number(above=True)


def _log_level(value: Any) -> str:
    aliases = {"WARN": "WARNING", "FATAL": "CRITICAL"}
    aliases.update({str(level): name for name, level in LOG_LEVELS.items()})
    return str(checks.one_of(*LOG_LEVELS)(aliases.get(str(value).upper(), value)))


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
        "min_replicas": checks.whole(0, spec.REPLICAS_MAX),
        "initial_replicas": checks.whole(0, spec.REPLICAS_MAX),
        "max_replicas": checks.whole(1),
        "target_ongoing_requests": _POSITIVE,
        "metrics_interval_s": _POSITIVE,
        "look_back_period_s": _POSITIVE,
        "smoothing_factor": _POSITIVE,
        "upscale_smoothing_factor": _POSITIVE,
        "downscale_smoothing_factor": _POSITIVE,
        "upscaling_factor": _POSITIVE,
        "downscaling_factor": _POSITIVE,
        "upscale_delay_s": checks.number(),
        "downscale_delay_s": checks.number(),
        "downscale_to_zero_delay_s": checks.number(),
        "aggregation_function": checks.one_of("mean", "max", "min"),
        "policy": checks.anything,
        "_serialized_policy_def": checks.anything,
    },
    renamed={
        "target_num_ongoing_requests_per_replica": "target_ongoing_requests",
        "_policy": "policy",
    },
    tolerant=True,
)

LOGGING = Table(
    {
        "encoding": checks.one_of("TEXT", "JSON"),
        "log_level": _log_level,
        "logs_dir": checks.text,
        "enable_access_log": checks.boolean,
        "additional_log_standard_attrs": checks.list_of(checks.one_of(*LOG_RECORD_ATTRIBUTES)),
    }
)

TLS_KEYS = "ssl_keyfile", "ssl_certfile", "ssl_keyfile_password", "ssl_ca_certs"

PORT = checks.whole(0, 65535)
NO_PROXY = "Disabled", "NoServer"  # Values of proxy_location.


def _root_path(value: Any) -> str:
    if not isinstance(value, str):
        raise Invalid("a path")
    return checks.route_prefix(f"/{value.strip('/')}").rstrip("/")


HTTP = Table(
    {
        "host": checks.text,
        "port": PORT,
        "root_path": _root_path,
        "request_timeout_s": checks.number(-1),
        "keep_alive_timeout_s": checks.number(),
        **dict.fromkeys(TLS_KEYS, checks.text),
    }
)

_ACTOR = Table(
    {
        "num_cpus": checks.number(),
        "num_gpus": checks.gpu_count,
        "memory": checks.size(0, "2GB"),
        "object_store_memory": checks.number(),
        "resources": checks.mapping,
        "accelerator_type": checks.text,
        "runtime_env": _runtime_env.TABLE,
        "label_selector": checks.mapping,
        "fallback_strategy": checks.list_of(checks.mapping),
    }
)

DEPLOYMENT = Table(
    {
        "name": checks.text,
        "version": checks.text,
        "prev_version": checks.text,
        "num_replicas": checks.either("auto", checks.whole(1, spec.REPLICAS_MAX)),
        "route_prefix": checks.route_prefix,
        "ray_actor_options": _ACTOR,
        "user_config": _user_config,
        "max_ongoing_requests": checks.whole(1),
        "max_queued_requests": checks.either(-1, checks.whole(1)),
        "autoscaling_config": AUTOSCALING,
        "graceful_shutdown_wait_loop_s": checks.number(),
        "graceful_shutdown_timeout_s": checks.number(),
        "health_check_period_s": _POSITIVE,
        "health_check_timeout_s": _POSITIVE,
        "logging_config": LOGGING,
        "max_constructor_retry_count": checks.whole(1),
        "max_replicas_per_node": checks.whole(1),
        "placement_group_bundles": checks.list_of(checks.mapping),
        "placement_group_strategy": checks.one_of("PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD"),
        "placement_group_bundle_label_selector": checks.list_of(checks.mapping),
        "request_router_config": checks.anything,
        "is_driver_deployment": checks.boolean,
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


def override(earlier: Options, later: Options) -> Options:
    """Merges two sets of options. A nested one, such as ray_actor_options, is replaced whole."""
    options = {**earlier, **later}
    if options.get("num_replicas") == "auto":
        del options["num_replicas"]
        scaling = options.get("autoscaling_config") or {}
        options["autoscaling_config"] = {"max_replicas": AUTO_MAX_REPLICAS, **scaling}
    return options
