"""Records and replays what code sets before an import: environment, sys.path, warnings, logging."""

import builtins
import contextlib
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any, TypedDict


class Changes(TypedDict, total=False):
    env: dict[str, str | None]
    path: list[str]
    filters: list[list[Any]]  # Arguments of `filterwarnings`, with a category by its name.
    log: list[int]  # The root logger's level, and whether it has a handler.


class Baseline:
    """The settings as they would be without the user's code."""

    def __init__(self) -> None:
        self._env = dict(os.environ)
        self._path = list(sys.path)
        self._filters = list(warnings.filters)
        self._log = _log()

    def env_changes(self) -> dict[str, str | None]:
        env = dict(os.environ)
        return {name: env.get(name) for name, _ in self._env.items() ^ env.items()}

    def changes(self) -> Changes | None:
        """Returns what the user's code has changed, or None if a template cannot replay it."""
        filters: list[Any] = [each for each in warnings.filters if each not in self._filters]
        if any(action == "error" for action, *_ in filters):
            return None
        changes = Changes(
            env=self.env_changes(),
            filters=[
                [action, _pattern(message), category.__name__, _pattern(module), line]
                for action, message, category, module, line in reversed(filters)
                if category.__module__ == "builtins"
            ],
        )
        if sys.path != self._path:
            changes["path"] = list(map(str, sys.path))
        if _log() != self._log:
            changes["log"] = _log()
        return changes

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """Adds the changes made in the block to the baseline: they are not the user's."""
        before = Baseline()
        try:
            yield
        finally:
            _apply(self._env, before.env_changes())
            self._path += [each for each in sys.path if each not in before._path]
            self._filters += [each for each in warnings.filters if each not in before._filters]
            if before._log == self._log:
                self._log = _log()


@contextlib.contextmanager
def replaying(changes: Changes, clashes: list[str], *, minds_filters: bool) -> Iterator[None]:
    """Makes the changes around an import, and undoes them, since each replica makes them again.

    A replica makes them after the import, though, and so would overwrite a setting that the
    library also changed. Such settings are added to `clashes`.
    """
    env, root = changes.get("env", {}), logging.root
    old_env = {name: os.environ.get(name) for name in env}
    old_path, old_filters = list(sys.path), list(warnings.filters)
    old_level, old_handlers = root.level, list(root.handlers)

    _apply(os.environ, env)
    path = changes.get("path", old_path)
    sys.path[:] = path
    for action, message, category, module, line in changes.get("filters", ()):
        warnings.filterwarnings(action, message, getattr(builtins, category), module, line)
    filters = list(warnings.filters)
    if log := changes.get("log"):
        root.setLevel(log[0])
        root.handlers[:] = [logging.NullHandler()] * log[1]
    handlers = list(root.handlers)
    try:
        yield
    finally:
        clashes += [f"set {name}" for name in env if os.environ.get(name) != env[name]]
        _apply(
            os.environ, {name: old_env[name] for name in env if os.environ.get(name) == env[name]}
        )
        if "path" in changes:
            added = [each for each in sys.path if each not in path and each not in old_path]
            sys.path[:] = old_path + added
        if replayed := [each for each in filters if each not in old_filters]:
            if minds_filters and warnings.filters != filters:
                clashes.append("changed the filters of warnings")
            warnings.filters[:] = [each for each in warnings.filters if each not in replayed]  # type: ignore[index]
        if log:
            if (root.level, root.handlers) != (log[0], handlers):
                clashes.append("configured logging")
            if root.level == log[0]:
                root.setLevel(old_level)
            root.handlers[:] = old_handlers + [
                each for each in root.handlers if each not in handlers
            ]


def _log() -> list[int]:
    return [logging.root.level, int(bool(logging.root.handlers))]


def _pattern(text: Any) -> str:
    return str(getattr(text, "pattern", text or ""))


def _apply(env: Any, changes: dict[str, str | None]) -> None:
    for name, value in changes.items():
        if value is None:
            env.pop(name, None)
        else:
            env[name] = value
