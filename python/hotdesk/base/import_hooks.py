"""Patches other libraries, each right after it is imported, without causing its import."""

import functools
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_hooks: dict[str, list[Callable[[Any], None]]] = {}


def after_import(name: str, hook: Callable[[Any], None]) -> None:
    if name in sys.modules:
        hook(sys.modules[name])
        return
    _hooks.setdefault(name, []).append(hook)
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


def replacing(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Installs the decorated function as `owner.name`, with the original's name and signature."""
    return lambda function: setattr(owner, name, functools.wraps(getattr(owner, name))(function))


class _Finder:
    @classmethod
    def find_spec(
        cls, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _hooks:
            return None
        for finder in sys.meta_path:
            if finder is cls or not hasattr(finder, "find_spec"):  # An old six has such a finder.
                continue
            if found := finder.find_spec(name, path, target):
                if found.loader:
                    found.loader = _HookingLoader(found.loader)  # type: ignore[assignment]
                return found
        return None


class _HookingLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        module.__loader__ = self._loader
        if module.__spec__:
            module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for hook in _hooks.pop(name, ()):
            hook(module)
