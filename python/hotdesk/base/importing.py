"""Finding what `module:attribute` names."""

import difflib
import importlib
import os
import re
import sys
from types import ModuleType
from typing import Any

from hotdesk.base.errors import UserError

_SOURCE_BYTES_MAX = 1 << 20

# What targets have named. These are the user's own even if they have been installed.
users_packages: set[str] = set()
users_folders: set[str] = set()


def split(import_path: str) -> tuple[str, str]:
    """The module and the attribute of `module:attribute` or `module.attribute`."""
    module, _, attribute = import_path.rpartition(":" if ":" in import_path else ".")
    if not module or not attribute or module.startswith(".") or ":" in module or "/" in module:
        raise UserError(
            f"{import_path!r} is not an import path. Write module:attribute, as in main:app, "
            "and give --app-dir if the module is in another folder"
        )
    return module, attribute


def peek(import_path: str, app_dir: str) -> str:
    """The module's text, without running it; empty if it is not a file under `app_dir`."""
    stem = os.path.join(app_dir, *split(import_path)[0].split("."))
    for path in f"{stem}.py", os.path.join(stem, "__init__.py"):
        try:
            with open(path, errors="replace") as source:
                return source.read(_SOURCE_BYTES_MAX)
        except OSError:
            continue
    return ""


def import_module(import_path: str, app_dir: str) -> ModuleType:
    """With `app_dir` on the path."""
    module, attribute = split(import_path)
    users_packages.add(module.partition(".")[0])
    users_folders.add(app_dir)
    if app_dir not in sys.path:
        sys.path.insert(0, app_dir)
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        hint = f" Leave out the .py: {module[:-3]}:{attribute}." if module.endswith(".py") else ""
        raise UserError(
            f"there is no module {module!r} in {app_dir} or among the installed packages.{hint} "
            "Give --app-dir if it is in another folder"
        ) from None


def resolve(import_path: str, app_dir: str) -> Any:
    """Imports the module, and returns the attribute."""
    module, attribute = split(import_path)
    found: Any = import_module(import_path, app_dir)
    where = getattr(found, "__file__", None) or module
    for name in attribute.split("."):
        try:
            found = getattr(found, name)
        except AttributeError:
            near = difflib.get_close_matches(name, dir(found), n=1)
            remedy = f"Did you mean {near[0]!r}?" if near else "Name the variable that is the app"
            if re.search(
                rf"(?s)__main__.*\n[ \t]+{re.escape(name)} *=", peek(import_path, app_dir)
            ):
                remedy = 'Move it out of `if __name__ == "__main__":`, which is not run'
            raise UserError(f"{where} has no attribute {attribute!r}. {remedy}") from None
    return found
