"""`runtime_env`, as far as it can be honoured with nothing downloaded or installed."""

import os
import re
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from hotdesk.frameworks.ray_serve._plan import Options, Plan
from hotdesk.worker.checks import (
    Given,
    Table,
    Unfit,
    anything,
    complaint,
    environment,
    list_of,
    place,
    text,
)

_RAY_ITSELF = re.compile(r"\s*ray(?![\w.-])", re.IGNORECASE)
_REFUSED = {
    "conda": "Install hotdesk in that environment and run it there",
    "py_executable": "Install hotdesk for that Python and run it there",
    "container": "Install hotdesk in that image and run it there",
    "image_uri": "Install hotdesk in that image and run it there",
    "worker_process_setup_hook": "Call the hook at the top of the app's module",
    "java_jars": "Remove it",
    "nsight": "Run hotdesk under the profiler",
}


def _local_path(value: Any) -> str:
    if isinstance(value, ModuleType):
        value = next(iter(getattr(value, "__path__", [])), value.__file__)
    path = os.fspath(value) if isinstance(value, os.PathLike) else text(value)
    path = os.path.abspath(os.path.expanduser(path.removeprefix("file://")))
    if os.path.isdir(path) or (path.endswith(".py") and os.path.isfile(path)):
        return path
    if re.search(r"://|\.(zip|whl|gz)$", str(value)):
        raise Unfit("a local folder (URLs and archives are not supported yet: unpack it into one)")
    raise Unfit(f"a folder that exists (a relative one starts from {os.getcwd()})")


def _working_dir(value: Any) -> str:
    path = _local_path(value)
    if not os.path.isdir(path):
        raise Unfit("a folder")
    return path


def _requirements(value: Any) -> list[str]:
    if isinstance(value, Mapping):
        value = value.get("packages") or []
    if isinstance(value, str):
        if not os.path.isfile(value):
            raise Unfit("a list of requirements, or a file of them that exists")
        from hotdesk.worker import requirements  # Reading package metadata is slow to import.

        value = requirements.read_lines(value)
    return [line for line in list_of(text)(value) if not _RAY_ITSELF.match(line)]


def _finish(given: Given, env: Options) -> None:
    for key, remedy in _REFUSED.items():
        if env.get(key):
            raise complaint(given, key, f"runtime_env's {key} is not supported. {remedy}")
    for key in "pip", "uv":
        if key in env:
            env[key] = {"lines": env[key], "source": place(given, key) or f"runtime_env's {key}"}


TABLE = Table(
    {
        "env_vars": environment,
        "working_dir": _working_dir,
        "py_modules": list_of(_local_path),
        "pip": _requirements,
        "uv": _requirements,
        # These two only tune uploads and installs.
        "excludes": anything,
        "config": anything,
        **dict.fromkeys(_REFUSED, anything),
    },
    rule=_finish,
)


def merge(outer: Options, inner: Options) -> Options:
    """The inner one's keys win, except that variables add up."""
    variables = {**outer.get("env_vars", {}), **inner.get("env_vars", {})}
    return {**outer, **inner, "env_vars": variables}


def of_deployment(options: Options) -> Options:
    env: Options = options.get("ray_actor_options", {}).get("runtime_env", {})
    return env


def before_import(plan: Plan) -> Options:
    """What the config file gives. An app has one deployment, so any override is that one's."""
    return merge(plan.runtime_env, of_deployment(plan.overrides[0]) if plan.overrides else {})


def enter(env: Options) -> None:
    """Puts all but the variables into effect; those are part of the template."""
    folders = [os.path.dirname(path) for path in env.get("py_modules", [])]
    if "working_dir" in env:
        os.chdir(env["working_dir"])
        folders.insert(0, env["working_dir"])
    sys.path[:0] = [folder for folder in folders if folder not in sys.path]
    require_packages(env)


def require_packages(env: Options) -> None:
    for key in "pip", "uv":
        if key in env:
            from hotdesk.worker import requirements  # Reading package metadata is slow to import.

            requirements.require(env[key]["lines"], source=env[key]["source"])
