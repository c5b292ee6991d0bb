"""Finds and imports what `module:attribute` names."""

import ast
import difflib
import importlib
import os
import re
import sys
from types import ModuleType
from typing import Any

from hotdesk.base import python_source
from hotdesk.base.errors import UserError

CONFIG_SUFFIXES = ".yaml", ".yml", ".json"

# The packages and folders that targets name. They count as the user's code even if installed.
users_packages: set[str] = set()
users_folders: set[str] = set()


def split(import_path: str) -> tuple[str, str]:
    """Returns the module and the attribute of `module:attribute` or `module.attribute`."""
    module, _, attribute = import_path.rpartition(":" if ":" in import_path else ".")
    if not module or not attribute or module.startswith(".") or ":" in module or "/" in module:
        raise UserError(
            f"{import_path!r} is not an import path. Write module:attribute, as in main:app, "
            "and give --app-dir if the module is in another folder"
        )
    return module, attribute


def looks_like_import_path(text: str) -> bool:
    """Whether a target is meant as `module:attribute`, rather than as a file that may be absent."""
    is_path = os.path.exists(text) or text.lower().endswith((*CONFIG_SUFFIXES, ".py"))
    return not is_path and bool(re.search(r":|\w\.\w", text))


def find_file(module: str, folder: str) -> str | None:
    """Returns the source file of a module under `folder`, without importing anything."""
    stem = os.path.join(folder, *module.split("."))
    return next(filter(os.path.isfile, (f"{stem}.py", os.path.join(stem, "__init__.py"))), None)


def peek(import_path: str, app_dir: str, *, containing: str = "") -> ast.Module:
    """Parses an import path's module without running it. See `python_source.read`."""
    return python_source.read(find_file(split(import_path)[0], app_dir), containing=containing)


def import_module(import_path: str, app_dir: str) -> ModuleType:
    """Puts `app_dir` on `sys.path`, and imports the module."""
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
            if _is_set_only_in_main(name, peek(import_path, app_dir)):
                remedy = 'Move it out of `if __name__ == "__main__":`, which is not run'
            raise UserError(f"{where} has no attribute {attribute!r}. {remedy}") from None
    return found


def _is_set_only_in_main(name: str, tree: ast.Module) -> bool:
    return any(
        isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Store)
        for block in tree.body
        if isinstance(block, ast.If) and "__main__" in ast.unparse(block.test)
        for node in ast.walk(block)
    )
