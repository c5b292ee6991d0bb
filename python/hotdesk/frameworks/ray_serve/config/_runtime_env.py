"""`runtime_env`. Checking one downloads and unpacks its archives; `variables` installs for it."""

import json
import os
import re
import sys
from collections import ChainMap
from collections.abc import Mapping, MutableMapping
from dataclasses import replace
from types import ModuleType
from typing import Any
from urllib.parse import unquote

from hotdesk.base.errors import UserError, warn
from hotdesk.config.checks import (
    Check,
    Given,
    Invalid,
    Table,
    anything,
    boolean,
    environment,
    error_at,
    list_of,
    place,
    text,
)
from hotdesk.frameworks.ray_serve.config._plan import Options, Plan

RAY_VERSION = "2.54.0"  # The release whose behaviour hotdesk follows.

_REFUSED = {
    "conda": "Install hotdesk in that environment and run it there",
    "py_executable": "Install hotdesk for that Python and run it there",
    "container": "Install hotdesk in that image and run it there",
    "image_uri": "Install hotdesk in that image and run it there",
    "worker_process_setup_hook": "Call the hook at the top of the app's module",
    "java_jars": "Remove it",
    "nsight": "Run hotdesk under the profiler",
}

# Like `Plan.layers`, for what only the code asks for.
_layers_of_code: dict[str, list[str]] = {}
# The folders of archives, by the hash of their locations, which may have passwords.
_archives_unpacked: dict[str, str] = {}
_archives_recalled: dict[str, str] = {}


def _location(value: Any) -> str:
    """An HTTP URL, or the absolute path of something that exists."""
    if isinstance(value, ModuleType):
        value = next(iter(getattr(value, "__path__", [])), value.__file__)
    location = os.fspath(value) if isinstance(value, os.PathLike) else text(value).strip()
    if _is_url(location):
        return location
    if found := re.match(r"(?:file|local)://(.*)", location):
        location = found[1] if os.path.exists(found[1]) else unquote(found[1])
    elif "://" in location:
        raise Invalid("a local path, or an HTTP or HTTPS URL such as a bucket's presigned one")
    path = os.path.abspath(os.path.expanduser(location))
    if not os.path.isdir(path) and not os.path.isfile(path):
        raise Invalid(
            f"a folder or a zip file that exists (a relative one starts from {os.getcwd()})"
        )
    return path


def _is_url(location: str) -> bool:
    return location.lower().startswith(("http://", "https://"))


def _unpacked(location: str) -> tuple[str, str | None]:
    """An archive's folder, and the one folder in it if there is nothing else."""
    from hotdesk.environments import (  # Most apps have none, and they are slow.
        archives,
        cache,
        sources,
    )

    key = cache.key_of(location)
    if key in _archives_recalled:
        root = _archives_recalled[key]
    elif _is_url(location):
        root = archives.fetch(location, token=os.environ.get("RAY_RUNTIME_ENV_BEARER_TOKEN"))
        sources.include_download(root)
    else:
        root = archives.unpack(location)
        sources.include_file(location)
    _archives_unpacked[key] = root
    return root, archives.only_folder(root)


def _working_dir(location: str) -> str:
    if os.path.isdir(location):
        return location
    root, inner = _unpacked(location)
    return inner or root


def _module_folders(location: str) -> list[str]:
    """What goes on the path for one of `py_modules`."""
    if not _is_url(location) and (os.path.isdir(location) or location.endswith(".py")):
        return [os.path.dirname(location)]
    root, inner = _unpacked(location)
    if inner is None:
        return [root]
    # It is a repository, or a package. A package's modules must not hide others of their names.
    return [root] if os.path.exists(os.path.join(inner, "__init__.py")) else [inner, root]


def _lines(value: Any) -> list[str]:
    """A file becomes a line that includes it."""
    if not isinstance(value, str | os.PathLike):
        lines: list[str] = list_of(text)(value)
        return lines
    if not os.path.isfile(value):
        raise Invalid("a list of requirements, or a file of them that exists")
    return [f"-r {os.path.abspath(value)}"]


def _packages(tool: str) -> Check:
    options = "pip_install_options" if tool == "pip" else "uv_pip_install_options"
    checks: dict[str, Check] = {"packages": _lines, options: list_of(text)}
    table = Table({**checks, f"{tool}_check": boolean, f"{tool}_version": anything})

    def check(value: Any) -> Options:
        given = table(value) if isinstance(value, Mapping) else {"packages": _lines(value)}
        strict = ["--strict"] if given.get(f"{tool}_check") else []
        return {"lines": given.get("packages", []), "options": given.get(options, []) + strict}

    return check


def _finish(given: Given, env: Options) -> None:
    for key, remedy in _REFUSED.items():
        if env.get(key):
            raise error_at(given, key, f"runtime_env's {key} is not supported. {remedy}")
    for key in env.keys() & {"pip", "uv"}:
        env[key].update(source=place(given, key) or f"runtime_env's {key}", folder=os.getcwd())
    try:
        if (key := "working_dir") in env:
            env[key] = _working_dir(env[key])
        if (key := "py_modules") in env:
            env[key] = [folder for each in env[key] for folder in _module_folders(each)]
    except UserError as error:
        raise error_at(given, key, str(error)) from None


TABLE = Table(
    {
        "env_vars": environment,
        "working_dir": _location,
        "py_modules": list_of(_location),
        "pip": _packages("pip"),
        "uv": _packages("uv"),
        # These two only tune uploads and installs.
        "excludes": anything,
        "config": anything,
        **dict.fromkeys(_REFUSED, anything),
    },
    rule=_finish,
)


def with_archives(plan: Plan) -> Plan:
    """After the import. It makes their content part of the app's version."""
    return replace(plan, archives=dict(_archives_unpacked))


def recall(plan: Plan) -> None:
    """Before an import. A later one of the same version downloads nothing, and gets the same."""
    _archives_recalled.update(plan.archives)


def merge(outer: Options, inner: Options) -> Options:
    """The inner one's keys win, except that variables add up."""
    variables = {**outer.get("env_vars", {}), **inner.get("env_vars", {})}
    return {**outer, **inner, "env_vars": variables}


def of_deployment(options: Options) -> Options:
    env: Options = options.get("ray_actor_options", {}).get("runtime_env", {})
    return env


def before_import(plan: Plan) -> Options:
    """What the config file gives, with its first override: most apps have one deployment."""
    return merge(plan.runtime_env, of_deployment(plan.overrides[0]) if plan.overrides else {})


def enter(env: Options) -> None:
    """Puts into effect all but what `variables` gives; those are part of the template."""
    folders = list(env.get("py_modules", []))
    if "working_dir" in env:
        os.chdir(env["working_dir"])
        folders.insert(0, env["working_dir"])
    sys.path[:0] = [folder for folder in folders if folder not in sys.path]


def install(plan: Plan) -> None:
    """Installs what the config file asks for, and notes it in the plan for the app's templates."""
    for override in {}, *plan.overrides:
        _layers(plan, merge(plan.runtime_env, of_deployment(override)), plan.layers)


def variables(plan: Plan, env: Options) -> dict[str, str]:
    """The environment of a template, for a `runtime_env` that has been merged with the app's."""
    given: dict[str, str] = env.get("env_vars", {})
    if not (found := _layers(plan, env, ChainMap(_layers_of_code, plan.layers))):
        return given
    from hotdesk.environments import layers

    return layers.variables(found, given)


def _layers(plan: Plan, env: Options, known: MutableMapping[str, list[str]]) -> list[str]:
    """A deployment's lie on top of the app's, which the import of the app's module needs."""
    found: list[str] = []
    asked: list[Any] = []
    for each in plan.runtime_env, env:
        for key in "py_modules", "pip", "uv":
            if each.get(key) and (key, each[key]) not in asked:
                asked.append((key, each[key]))
                name = json.dumps(asked, sort_keys=True)
                if name not in known:
                    known[name] = _add_layer(key, each, found)
                found = known[name]
    return found


def _add_layer(key: str, env: Options, below: list[str]) -> list[str]:
    if key == "py_modules":
        asked: Options = {
            "lines": _needs_of_wheels(env[key]),
            "source": key,
            "folder": "/",
            "options": [],
        }
    else:
        asked = env[key]
    if not asked["lines"]:
        return below
    from hotdesk.environments import layers, requirements  # Package metadata is slow to import.

    folder: str = env.get("working_dir") or asked["folder"]
    names = {"RAY_RUNTIME_ENV_CREATE_WORKING_DIR": folder}
    listing = requirements.parse(asked["lines"], where=asked["source"], folder=folder, names=names)
    wanted = layers.Wanted(
        listing=listing,
        source=asked["source"],
        folder=folder,
        options=asked["options"],
        env={**env.get("env_vars", {}), **names},
        provided=["ray"],
        is_for_pip=key != "uv",
    )
    for line in requirements.pins_excluding(listing.lines, "ray", RAY_VERSION):
        warn(
            f"{line.where}: not installing {line.text}. hotdesk stands in for Ray, and behaves as "
            f"{RAY_VERSION} does. Check that the app suits that release, and remove the line"
        )
    return layers.add(wanted, below)


def _needs_of_wheels(folders: list[str]) -> list[str]:
    from importlib import metadata

    from hotdesk.environments import cache

    wheels = metadata.distributions(path=list(filter(cache.holds, folders)))
    return [need for wheel in wheels for need in wheel.requires or []]
