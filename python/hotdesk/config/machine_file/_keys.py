"""The keys of the file, and their checks. Each is published, so each is here to stay."""

import json
import re
from typing import Any

from hotdesk import spec
from hotdesk.config import config_file
from hotdesk.config.checks import (
    Given,
    Invalid,
    Table,
    boolean,
    environment,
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

VERSION = 1

_SECONDS_MAX = 1e9

# No one means `memory: 16` to be sixteen bytes.
_MEMORY = size(1_000_000, "6GB or 512MiB")


def _line(value: Any) -> str:
    if not re.fullmatch(r"[^\0-\x1f\x7f]+", line := str(value).strip()):
        raise Invalid("one line of text")
    return line


def _access_log(value: Any) -> str:
    try:
        return "on" if boolean(value) else "off"
    except Invalid:
        return str(one_of("text", "json", "off")(value))


def _origins(value: Any) -> str:
    return ",".join(list_of(text)([value] if isinstance(value, str) else value))


def _arguments(value: Any) -> Any:
    arguments = config_file.plain(mapping(value))
    try:
        json.dumps(arguments, allow_nan=False)
    except ValueError:
        raise Invalid("a mapping whose numbers are finite") from None
    return arguments


def _check_counts(given: Given, settings: dict[str, Any]) -> None:
    for key in "min_replicas", "max_replicas":
        if key in settings and "replicas" in settings:
            raise error_at(
                given, key, f"replicas fixes the count, so it excludes {key}. Remove one of them"
            )
    least, most = settings.get("min_replicas", 0), settings.get("max_replicas", spec.REPLICAS_MAX)
    if most < least:
        raise error_at(
            given,
            "max_replicas",
            f"max_replicas must be at least min_replicas, {least}, not {most}",
        )


def _refuse_stray_key(given: Given, checked: dict[str, Any]) -> None:
    """To pass over it with a warning would be to serve anyone."""
    for key in given:
        if key not in checked and re.match(r"(?i)api.?key|keys?.?file|auth(?!ors?$)", str(key)):
            raise error_at(
                given,
                key,
                f"this {key} would guard nothing. At the top level, set api_key_file to the path "
                "of a file that has a key on each line",
            )


def _finish_top(given: Given, top: dict[str, Any]) -> None:
    _refuse_stray_key(given, top)
    _strip(given, top, "host", "admin_host", "api_key_file")


def _finish_app(given: Given, app: dict[str, Any]) -> None:
    _refuse_stray_key(given, app)
    if "target" not in app:
        raise error_at(
            given,
            None,
            "this app has no target. Add one: a Ray Serve YAML file, module:attribute, or a "
            "folder with a handler.py",
        )
    _check_counts(given, app)
    _strip(given, app, "target", "name", "app_dir")


def _strip(given: Given, checked: dict[str, Any], *keys: str) -> None:
    for key in checked.keys() & keys:
        try:
            checked[key] = _line(checked[key])
        except Invalid as invalid:
            raise error_at(given, key, f"{key} must be {invalid}, not {checked[key]!r}") from None


def _apps(value: Any) -> Any:
    try:
        return list_of(mapping)(value)
    except Invalid:
        raise Invalid("a list whose items start like `- target: main:app`") from None


def _deployments(value: Any) -> Any:
    if not isinstance(value, dict):
        raise Invalid("a mapping from names to settings, as in `Model: {replicas: 2}`")
    return value


DEPLOYMENT = Table(
    {
        "replicas": whole(1, spec.REPLICAS_MAX),
        "min_replicas": whole(0, spec.REPLICAS_MAX),
        "max_replicas": whole(1, spec.REPLICAS_MAX),
        "replicas_per_process": whole(1, 64),
        "target_ongoing_requests": number(0.001, 1e6),
        "upscale_delay_s": number(0, _SECONDS_MAX),
        "downscale_delay_s": number(0, _SECONDS_MAX),
        "num_gpus": gpu_count,
        "num_cpus": number(0, 100_000),
        "gpu_memory": _MEMORY,
        "pinned": boolean,
        "evictable": boolean,
        "share_weights": boolean,
        "auto_batch": boolean,
        "max_ongoing_requests": whole(1, spec.SLOTS_MAX),
        "max_queued_requests": whole(-1, 1_000_000_000),
        "request_timeout_s": number(0.001, _SECONDS_MAX),
        "retries": whole(0, 1),
        "drain_timeout_s": number(0, _SECONDS_MAX),
        "hang_timeout_s": number(0.1, _SECONDS_MAX),
        "max_memory": _MEMORY,
        "max_requests": whole(1, 10**15),
    },
    renamed={"num_replicas": "replicas"},  # As Serve spells it.
    rule=_check_counts,
)

APP = Table(
    {
        "target": text,
        "name": text,
        "route_prefix": route_prefix,
        "args": _arguments,
        "env": environment,
        "app_dir": text,
        "deployments": _deployments,
        **DEPLOYMENT.keys,
    },
    renamed=DEPLOYMENT.renamed,
    rule=_finish_app,
)

TOP = Table(
    {
        "version": whole(1),
        "host": text,
        "port": whole(0, 65535),
        "admin_host": text,
        "admin_port": whole(0, 65535),
        "agent_port": whole(1, 65535),
        "api_key_file": text,
        "allowed_origins": _origins,
        "cpus": number(0.01, 100_000),
        "memory": _MEMORY,
        "max_wait": number(0, _SECONDS_MAX),
        "max_body_size": size(0, "100MB"),
        "access_log": _access_log,
        "log_format": one_of("text", "json"),
        "apps": _apps,
    },
    rule=_finish_top,
)
