"""One adapter per framework; `hotdesk.spec.adapter` has their contract. Private to hotdesk."""

import importlib
import os
import re
from types import ModuleType

from hotdesk import scripts, spec
from hotdesk.base import importing
from hotdesk.base.errors import UserError
from hotdesk.config import machine_file
from hotdesk.frameworks import bentoml

_KINDS = "a hotdesk.yaml, a Ray Serve YAML file, a script, module:attribute, hf:MODEL, or a folder"
_LOOKS_LIKE_SERVE = re.compile(r"\bray\.serve\b|^\s*from\s+ray\s+import\b.*\bserve\b", re.MULTILINE)


def read(target: spec.Target) -> spec.Manifest:
    if manifest := scripts.manifest_for(target.text):
        return manifest
    if path := machine_file.find(target.text):
        from hotdesk.config.machine_file import reading  # It imports yaml, which is slow.

        return reading.read(path, target, _read_framework)
    return _read_framework(target)


def import_adapter(framework: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{framework}")


def is_script(word: str) -> bool:
    """Whether a Python file is to be run, and not read by an adapter."""
    is_handler = os.path.basename(word) == "handler.py"
    return not (is_handler or os.path.isdir(word) or bentoml.recognises(word, "."))


def for_scripts() -> scripts.Adapter:
    """Ray Serve is the one framework whose apps are deployed by scripts."""
    from hotdesk.frameworks.ray_serve import _script

    return _script


def _read_framework(target: spec.Target) -> spec.Manifest:
    adapter = import_adapter(_choose(target))
    manifest: spec.Manifest = adapter.read(target)
    return manifest


def _choose(target: spec.Target) -> str:
    text = target.text
    if os.path.basename(text) != "handler.py" and bentoml.recognises(text, target.app_dir):
        return "bentoml"
    if os.path.isdir(text) or (os.path.basename(text) == "handler.py" and os.path.isfile(text)):
        return "huggingface"
    if text.endswith(".py") and os.path.isfile(text):
        module = os.path.basename(text)[:-3]
        raise UserError(
            f"{text} is a script, which only the command line can run. Name the app in it, as in "
            f"{module}:app"
        )
    if text.startswith("hf:") and not _names_a_module(target):
        return "huggingface"
    if os.path.exists(text):
        return "ray_serve"
    if text.lower().endswith((".yaml", ".yml", ".json", ".py")) or not re.search(r":|\w\.\w", text):
        raise UserError(f"there is no file or folder {text!r}. A target is {_KINDS}")
    # Only a guess, which the adapter corrects once it has imported the module.
    return "ray_serve" if _LOOKS_LIKE_SERVE.search(importing.peek(text, target.app_dir)) else "asgi"


def _names_a_module(target: spec.Target) -> bool:
    """Whether `hf:app` means the `app` in an hf.py."""
    return target.text[3:].isidentifier() and bool(importing.peek(target.text, target.app_dir))
