"""The keys of the file, and their checks. Each is published, so each is here to stay.

Only the keys that say what to run are listed here. The settings come from the core's table.
"""

import contextlib
import json
import os
import re
from typing import Any

from hotdesk import spec
from hotdesk.config import checks, config_file
from hotdesk.config.checks import Check, Given, Invalid, Table, error_at

VERSION = 1


class Schema:
    """The checks for the three levels of one file: its top, an app, and a deployment."""

    def __init__(self, rows: spec.SettingsTable, folder: str) -> None:
        def checks_at(*levels: str) -> dict[str, Check]:
            return {row["key"]: _check_of(row) for row in rows if row["level"] in levels}

        self._rows, self._folder = rows, folder
        renamed = {"num_replicas": "replicas"}  # As Serve spells it.
        app = {
            "target": checks.line,
            "name": checks.line,
            "route_prefix": checks.route_prefix,
            "args": _arguments,
            "env": checks.environment,
            "app_dir": checks.line,
            "deployments": _deployments,
        }
        top = {"version": checks.whole(1), **checks_at("server", "apps"), "apps": _apps}
        self.top = Table(top, rule=_refuse_stray_key)
        self.app = Table({**app, **checks_at("deployment")}, renamed, rule=_check_app)
        self.deployment = Table(checks_at("deployment"), renamed, rule=_check_counts)

    def settings(self, checked: dict[str, Any], level: str) -> dict[str, Any]:
        """Picks a level's settings from checked keys, and makes their paths absolute."""
        return {
            key: resolve(self._folder, checked[key]) if row["type"] == "path" else checked[key]
            for row in self._rows
            if row["level"] == level and (key := row["key"]) in checked
        }


def resolve(folder: str, path: str) -> str:
    return os.path.normpath(os.path.join(folder, os.path.expanduser(path)))


def _check_of(row: dict[str, Any]) -> Check:
    low, high = row["low"], row["high"]
    size = checks.size(low, "6GB or 512MiB")
    by_type: dict[str, Check] = {
        "bool": checks.boolean,
        "integer": checks.whole(low, high),
        "number": checks.number(low, high),
        "gpus": checks.gpu_count,
        "size": checks.either(0, size) if row["default"] == 0 else size,
        "text": checks.line,
        "path": checks.line,
        "origins": _origins,
        "choice": lambda value: _choice(row["placeholder"].split("|"), value),
    }
    return by_type[row["type"]]


def _choice(words: list[str], value: Any) -> Any:
    if "on" in words:  # YAML reads `on` and `off` as true and false.
        with contextlib.suppress(Invalid):
            return "on" if checks.boolean(value) else "off"
    return checks.one_of(*words)(value)


def _origins(value: Any) -> str:
    return ",".join(checks.list_of(checks.text)([value] if isinstance(value, str) else value))


def _arguments(value: Any) -> Any:
    arguments = config_file.plain(checks.mapping(value))
    try:
        json.dumps(arguments, allow_nan=False)
    except ValueError:
        raise Invalid("a mapping whose numbers are finite") from None
    return arguments


def _apps(value: Any) -> Any:
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise Invalid("a list whose items start like `- target: main:app`")
    return value


def _deployments(value: Any) -> Any:
    if not isinstance(value, dict):
        raise Invalid("a mapping from names to settings, as in `Model: {replicas: 2}`")
    return value


def _check_counts(given: Given, settings: dict[str, Any]) -> None:
    for key in "min_replicas", "max_replicas":
        if key in settings and "replicas" in settings:
            raise error_at(
                given, key, f"replicas fixes the count, so it excludes {key}. Remove one of them"
            )
    least = settings.get("min_replicas", 0)
    if (most := settings.get("max_replicas", least)) < least:
        problem = f"max_replicas must be at least min_replicas, {least}, not {most}"
        raise error_at(given, "max_replicas", problem)


def _refuse_stray_key(given: Given, checked: dict[str, Any]) -> None:
    """Refuses a misspelt or misplaced api_key_file. A mere warning would leave the port open."""
    for key in given:
        if key not in checked and re.match(r"(?i)api.?key|keys?.?file|auth(?!ors?$)", str(key)):
            raise error_at(
                given,
                key,
                f"this {key} would guard nothing. At the top level, set api_key_file to the path "
                "of a file that has a key on each line",
            )


def _check_app(given: Given, app: dict[str, Any]) -> None:
    _refuse_stray_key(given, app)
    if "target" not in app:
        raise error_at(
            given,
            None,
            "this app has no target. Add one: a Ray Serve YAML file, module:attribute, or a "
            "folder with a handler.py",
        )
    _check_counts(given, app)
