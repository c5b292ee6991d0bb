"""Ray Serve apps, with no Ray.

`read` turns a target into one `config._plan.Plan` per app. A template puts `shim/`, our own `ray`
package, first on its path and imports the app through it. The shim only gives Ray's names to what
the modules here define, and none of them imports it.
"""

import difflib
import os
from typing import Any

from hotdesk import spec
from hotdesk.base import importing, python_source

TARGETS = "a Ray Serve config file, or a Serve app as module:attribute"

_CONFIG_KEYS = "applications", "import_path", "deployments", "http_options", "proxy_location"


def recognises(target: spec.Target) -> bool:
    """Guesses whether this is a Serve target, running no code. Loading corrects a wrong guess."""
    if os.path.isfile(target.text) and not target.text.endswith(".py"):
        from hotdesk.config import config_file  # It imports yaml, which is slow.

        return any(map(_is_config, config_file.read(target.text)))
    if not importing.looks_like_import_path(target.text):
        return False
    tree = importing.peek(target.text, target.app_dir, containing="ray")
    names = {*python_source.imported_names(tree)}
    if "ray" in names:  # Then it may use `ray.serve` with no import of its own.
        names |= python_source.calls(tree) | python_source.decorators(tree)
    return any(f"{name}.".startswith("ray.serve.") for name in names)


def _is_config(document: Any) -> bool:
    """Returns whether it is a Serve config. A misspelt key counts, so that `read` can report it."""
    return isinstance(document, dict) and (
        document.get("kind") == "RayService"
        or any(difflib.get_close_matches(str(key), _CONFIG_KEYS, cutoff=0.8) for key in document)
    )


def explain_miss(target: spec.Target) -> str | None:
    from hotdesk.frameworks.ray_serve.config._serve_config import NO_CONFIG

    return f"{target.text} {NO_CONFIG}" if os.path.isfile(target.text) else None


def read(target: spec.Target) -> spec.Manifest:
    from hotdesk.frameworks.ray_serve.config import _reading

    return _reading.read(target)
