"""Notes the libraries that a replica imports, so that its template can import them for the rest.

Importing a library sooner must not change what it does. So the notes end for good at the first
import that could have gone differently in the template: one that follows a change to the
environment, the path, the working folder or `sys.modules`, that uses a global random generator, or
that leads back to the user's own code.
"""

import asyncio
import contextlib
import importlib
import importlib.util
import os
import sys
import sysconfig
from typing import Any

from hotdesk.worker import _control, _generators, importing

_IMPORTS_MAX = 2000  # Code that tries a missing module in every request must not pay for ever.
_REPORTS_MAX = 4  # Each costs the template a fork and an audit.
_REPORT_DELAY_S = 1.0  # A request's imports go in one report.

# `import` and `import_module` both end up in its `_find_and_load`. A finder would be public, but
# is not told when an import ends.
_machinery: Any = sys.modules["_frozen_importlib"]

_first_path = list(sys.path)  # This module is imported before any of the user's.


class Teacher:
    """Make one just before the constructor."""

    def __init__(self) -> None:
        self._libraries = _Libraries()
        self._surroundings = _surroundings()
        self._known = set(sys.modules)
        self._names: list[str] = []
        self._imports = self._reports = 0
        self._is_watching = True
        self._is_in_library = False
        self._loop: asyncio.AbstractEventLoop | None = None
        self._find_and_load = _machinery._find_and_load
        _machinery._find_and_load = self._import

    def report(self) -> None:
        """Call it once the replica is ready. It calls itself for what requests import."""
        self._loop = asyncio.get_running_loop()
        names, self._names = self._names, []
        _control.tell("imported", modules=names)
        self._reports += 1
        if self._reports == _REPORTS_MAX:
            self._stop()

    def _stop(self) -> None:
        self._is_watching = False
        if _machinery._find_and_load == self._import:
            _machinery._find_and_load = self._find_and_load

    def _import(self, name: str, *rest: Any) -> Any:
        if self._is_watching and name not in sys.modules:
            is_library = self._libraries.has(name)
            if self._is_in_library:
                if not is_library:
                    self._stop()
            elif not is_library:
                self._known.update((name, name.partition(".")[0]))
            elif self._is_as_in_template():
                return self._import_library(name, *rest)
            else:
                self._stop()
        return self._find_and_load(name, *rest)

    def _is_as_in_template(self) -> bool:
        return self._surroundings == _surroundings() and self._known.issuperset(list(sys.modules))

    def _import_library(self, name: str, *rest: Any) -> Any:
        generators = _generators.states()
        self._is_in_library = True
        try:
            module = self._find_and_load(name, *rest)
        finally:
            self._is_in_library = False
            self._known = set(sys.modules)
            self._imports += 1
            if self._imports == _IMPORTS_MAX or _generators.were_used(generators):
                self._stop()
        if self._is_watching:
            self._surroundings = _surroundings()  # It will change them in the template too.
            self._note(name)
        return module

    def _note(self, name: str) -> None:
        self._names.append(name)
        if self._loop and len(self._names) == 1:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._loop.call_later, _REPORT_DELAY_S, self.report)


_teacher: Teacher | None = None


def note_ready() -> None:
    """On the event loop of a replica that is about to take requests."""
    if _teacher:
        _teacher.report()


def _surroundings() -> object:
    folder = os.stat(".")
    return dict(os.environb), list(sys.path), folder.st_dev, folder.st_ino


class _Libraries:
    """Tells Python's own modules and installed packages from the user's."""

    def __init__(self) -> None:
        folders = [folder for folder in _first_path if _has_installed_packages(folder)]
        folders += sysconfig.get_path("stdlib"), sysconfig.get_config_var("DESTSHARED") or ""
        self._folders = tuple(
            os.path.join(folder, "")
            for folder in folders
            if folder and folder not in importing.users_folders
        )
        self._verdicts = dict.fromkeys(importing.users_packages, False)

    def has(self, name: str) -> bool:
        """Also true of a module that does not exist, whose import does nothing."""
        package = name.partition(".")[0]
        if package not in self._verdicts:
            self._verdicts[package] = True  # A finder may import it while it looks.
            self._verdicts[package] = all(
                place.startswith(self._folders) for place in _places(package)
            )
        return self._verdicts[package]


def _has_installed_packages(folder: str) -> bool:
    try:
        return any(name.endswith(".dist-info") for name in os.listdir(folder))
    except OSError:
        return False


def _places(package: str) -> list[str]:
    try:
        found = importlib.util.find_spec(package)
    except (ImportError, ValueError):  # Made by hand, so from no folder of libraries.
        return [""]
    if found and found.has_location:
        return [str(found.origin)]
    return list(found.submodule_search_locations or ()) if found else []
