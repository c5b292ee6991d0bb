"""Replaces a function temporarily."""

import sys
from collections.abc import Callable
from typing import Any

# Imports are hooked at this module's `_find_and_load`, which `import` and `import_module` both
# call. A finder would be public API, but is not told when an import ends.
_machinery = sys.modules["_frozen_importlib"]


class Interception:
    """Calls `instead` with the original function and the arguments, until `end`.

    After `end`, code that has kept or wrapped the replacement reaches the original.
    """

    def __init__(self, owner: Any, name: str, instead: Callable[..., Any]) -> None:
        self._owner, self._name = owner, name
        self._instead: Callable[..., Any] | None = instead
        self._original = getattr(owner, name)
        # On a class use a function, which binds `self`. Elsewhere use a method, which cannot.
        self._replacement: Any = self._call
        if isinstance(owner, type):
            self._replacement = lambda *args, **kwargs: self._call(*args, **kwargs)
        setattr(owner, name, self._replacement)

    def _call(self, /, *args: Any, **kwargs: Any) -> Any:
        if instead := self._instead:
            return instead(self._original, *args, **kwargs)
        return self._original(*args, **kwargs)

    def end(self) -> None:
        self._instead = None
        if getattr(self._owner, self._name, None) is self._replacement:
            setattr(self._owner, self._name, self._original)


def imports(instead: Callable[..., Any]) -> Interception:
    """Intercepts imports, by full name. An `import` of a module that is loaded is not seen."""
    return Interception(_machinery, "_find_and_load", instead)
