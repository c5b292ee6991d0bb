"""Finds the boundary: the moment at which an adapter is about to run the user's first line.

A template stops there, in the middle of the adapter's `load`, and each of its forks goes on from
there. So whatever an adapter does before the user's import is done once, and in the same order.
"""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import SourceFileLoader
from typing import Any

from hotdesk.environments import libraries
from hotdesk.worker.template import _intercepting

# Adapters' callbacks, which get the rank of the replica that is about to run the user's import.
rank_listeners: list[Callable[[int], None]] = []
# An adapter's `with` expressions that do nothing, so that imports inside them may be preloaded.
no_op_blocks: set[str] = set()

_watch: "Watch | None" = None


def reach(modules: Sequence[str]) -> None:
    """Announces user code that is no module, such as a pickle, and first imports `modules`."""
    if _watch:
        _watch.reach(None, modules)


class Watch:
    """Calls `on_reached` at most once, with the first module's loader and the modules after it."""

    def __init__(
        self, on_reached: Callable[[SourceFileLoader | None, Sequence[str]], None]
    ) -> None:
        global _watch
        _watch = self
        self._on_reached = on_reached
        self._under_way: list[tuple[str, bool]] = []  # Imports, and whether each is a library's.
        self._hooks = (
            _intercepting.imports(self._import),
            _intercepting.Interception(SourceFileLoader, "get_code", self._get_code),
            # For modules that have no source: compiled ones, and those of other loaders.
            _intercepting.Interception(
                sys.modules["_frozen_importlib"], "_load_unlocked", self._load
            ),
        )

    def close(self) -> None:
        global _watch
        _watch = None
        for hook in self._hooks:
            hook.end()

    def reach(self, loader: SourceFileLoader | None, modules: Sequence[str]) -> None:
        self.close()
        self._on_reached(loader, modules)

    def _is_in_library(self) -> bool:
        return bool(self._under_way) and self._under_way[-1][1]

    def _import(self, original: Any, name: str, *rest: Any) -> Any:
        self._under_way.append((name, libraries.is_preloadable(name)))
        try:
            return original(name, *rest)
        finally:
            self._under_way.pop()

    def _get_code(self, original: Any, loader: SourceFileLoader, name: str) -> Any:
        if not self._is_in_library():
            # The import of `a.b` goes on after `a`, but what a library imports next is unknown.
            names = [name for name, _ in reversed(self._under_way)]
            self.reach(loader, [] if any(each for _, each in self._under_way) else names)
        return original(loader, name)

    def _load(self, original: Any, found: Any) -> Any:
        has_code = found.origin is not None
        if has_code and not self._is_in_library() and type(found.loader) is not SourceFileLoader:
            self.reach(None, [])
        return original(found)
