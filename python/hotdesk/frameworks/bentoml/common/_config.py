"""Reads BentoML's configuration file, for the address and for the lines in error messages.

BentoML reads and validates the file itself, with its older spellings and its overrides. But we need
the address before BentoML is imported, and BentoML's errors give no line numbers.
"""

import json
import os
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from hotdesk.base.errors import UserError, warn
from hotdesk.config import checks, config_file, tls
from hotdesk.config.config_file import Section

GPU = "nvidia.com/gpu"

_USUAL_NAMES = "configuration", "bentoml_configuration", "bentoml_config"
_RUNNER_KEYS = "batching logging metrics resources timeout traffic workers_per_resource"
_SERVICE_KEYS = (
    "backlog batching extra_ports grpc http logging max_runner_connections metrics monitoring name "
    "replicate_process resources runner_connection runner_probe ssl threads tracing traffic workers"
)


def find(folder: str) -> str | None:
    """Returns the file that BENTOML_CONFIG names. Like `bentoml serve`, we use no other."""
    if not (named := os.environ.get("BENTOML_CONFIG")):
        for name in (f"{stem}.{kind}" for stem in _USUAL_NAMES for kind in ("yml", "yaml")):
            if os.path.isfile(path := os.path.join(folder, name)):
                warn(f"not using {path}. To use it, run it as the target or set BENTOML_CONFIG")
        return None
    named = os.path.expanduser(os.path.expandvars(named))
    if not named.endswith((".yml", ".yaml")):
        raise UserError(f"BENTOML_CONFIG is {named}, but BentoML reads only .yml and .yaml files")
    for path in os.path.abspath(named), os.path.join(folder, named):
        if os.path.isfile(path):
            return path
    raise UserError(f"BENTOML_CONFIG names {named}, which is not there. Correct it or unset it")


def read(path: str | None) -> Section:
    documents = config_file.read(path) if path else []
    if len(documents) > 1 or not all(isinstance(each, Section) for each in documents):
        raise UserError(f"{path}:1: this must be one mapping, with keys such as api_server")
    return documents[0] if documents else Section(path or "", 1)


def address(path: str | None) -> tuple[str | None, int | None]:
    """Returns the host and the port, each None unless a setting gives it."""
    found: dict[str, Any] = {}
    for key, value, place in _settings(path):
        try:  # Check every setting: BentoML would read an unset variable as empty text.
            text = checks.expand(str(value), os.environ, in_any_case=True)
        except checks.UnsetVariable as unset:
            raise UserError(f"{place}: {key} {unset}") from None
        named = re.fullmatch(r"(?:api_server|api_server\.http|services\.http)\.(host|port)", key)
        if not named or value is None:
            continue
        try:
            found[named[1]] = checks.whole(1, 65535)(text) if named[1] == "port" else text
        except checks.Invalid as invalid:
            raise UserError(f"{place}: the port must be {invalid}, not {text!r}") from None
    return found.get("host") or None, found.get("port")


def refuse_tls(path: str | None) -> None:
    """Raises if any setting asks for TLS, even one that BentoML would ignore."""
    in_force = {key: (value, place) for key, value, place in _settings(path)}
    for key, (value, place) in in_force.items():
        if re.search(r"(^|\.)ssl(\.(enabled|certfile|keyfile))?$", key) and tls.is_on(value):
            raise UserError(f"{place}: {tls.refusal(key)}")


def _settings(path: str | None) -> Iterator[tuple[str, Any, str]]:
    """Yields each setting's dotted key, value, and file line or variable. Later ones override."""
    yield from _flatten(read(path), "", "")
    if text := os.environ.get(variable := "BENTOML_CONFIG_OVERRIDES"):
        try:
            yield from _flatten(checks.mapping(json.loads(text)), "", variable)
        except (ValueError, checks.Invalid):
            raise UserError(f"{variable} must be a JSON object. Correct it or unset it") from None
    variable = "BENTOML_CONFIG_OPTIONS"
    for option in re.findall(r'(?:"[^"]*"|\S)+', os.environ.get(variable, "")):
        key, equals, value = option.replace('"', "").partition("=")
        if not equals:
            raise UserError(f"{variable} has {option!r}. Write each option as dotted.key=value")
        yield key, value, variable
    for key, variable in ("host", "BENTOML_HOST"), ("port", "BENTOML_PORT"):
        yield f"api_server.{key}", os.environ.get(variable) or None, variable


def _flatten(given: Mapping[Any, Any], prefix: str, place: str) -> Iterator[tuple[str, Any, str]]:
    for key, value in given.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.", place)
        else:
            yield f"{prefix}{key}", value, checks.place(given, key) or place


def check_shape(top: Section) -> None:
    """Refuses unknown non-mapping keys, which BentoML reads as runners or services, and crashes."""
    for part, known in ("runners", _RUNNER_KEYS.split()), ("services", _SERVICE_KEYS.split()):
        section = _section(top, part)
        for key in section:
            if key not in known and not isinstance(section[key], Section):
                raise section.error(key, f"there is no key {key!r}. {checks.suggest(key, known)}")


def review_for_runners(top: Section, names: Collection[str]) -> None:
    """Warns of the keys that BentoML would silently ignore."""
    if top.get("services"):
        why = "a service of the runners API reads api_server and runners"
        warn(f"{top.place('services')}: ignoring services, because {why}")
    runners = _section(top, "runners")
    for section in _shared_and_own(runners, _RUNNER_KEYS, names):
        resources = _section(section, "resources")
        for key in resources:
            if key != GPU and GPU in str(key):
                warn(f"{resources.place(key)}: taking {key!r} for {GPU}. Write `{GPU}:` here")
            elif key not in (GPU, "cpu"):
                checks.warn_unknown(resources, key, [GPU, "cpu"])


def review_for_services(top: Section, names: Collection[str]) -> None:
    for part in filter(top.get, ("api_server", "runners")):
        why = "a class with @bentoml.service reads only `services`"
        warn(f"{top.place(part)}: ignoring {part}, because {why}")
    for section in _shared_and_own(_section(top, "services"), _SERVICE_KEYS, names)[1:]:
        for key in section.keys() - _SERVICE_KEYS.split():
            checks.warn_unknown(section, key, _SERVICE_KEYS.split())


def _shared_and_own(shared: Section, keys: str, names: Collection[str]) -> list[Section]:
    for key in shared:
        if key not in names and key not in keys.split():
            checks.warn_unknown(shared, key, [*names, *keys.split()])
    return [shared, *(_section(shared, name) for name in names)]


def _section(parent: Section, key: str) -> Section:
    found = parent.get(key)
    return found if isinstance(found, Section) else Section("", 0)


def raise_if_about_config(top: Section, error: Exception) -> None:
    """Raises BentoML's complaint about its configuration again, with the file and the line."""
    if not (complaint := str(error)).startswith("Invalid configuration"):
        return
    keys = re.findall(r"^Key '(.+)' error:$", complaint, re.MULTILINE)
    problem = complaint.splitlines()[-1]
    if wrong := re.match(r"Wrong keys? '(.+?)'.*? in (\{.*)", problem):
        # The complaint lists the defaults that the key was merged with, which are the known keys.
        known = [key for key in re.findall(r"'(\w+)':", wrong[2]) if key != wrong[1]]
        keys.append(wrong[1])
        problem = f"there is no such key. {checks.suggest(wrong[1], dict.fromkeys(known))}"
    else:
        problem = f"BentoML refuses its value: {problem}"
    section = top
    for key in keys[:-1]:  # Skip levels that the file lacks: an older spelling, or inheritance.
        section = _section(section, key) or section
    place = section.place(keys[-1]) if keys and keys[-1] in section else "BentoML's configuration"
    raise UserError(f"{place}: {'.'.join(keys) or 'a key'}: {problem}") from None
