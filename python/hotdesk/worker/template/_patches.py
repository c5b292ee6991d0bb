"""Notices that code has changed a library, which the next library to be imported could pick up."""

import gc
import os
import re
import sys
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from hotdesk.base import origins
from hotdesk.environments import libraries
from hotdesk.worker import _native

# Names that do not count as patches: they change routinely, or `_import_settings` watches them.
_DRIFTING = {
    "asyncio": {"get_event_loop", "create_task"},
    "sys": {"path"},
    "warnings": {"filters", "showwarning", "_showwarnmsg_impl"},
}


class _Seen(NamedTuple):
    module: object
    namespace: dict[str, Any]
    # For a library that is not well known: its dictionaries, classes and objects.
    inner: list[dict[Any, Any]]
    lists: list[list[Any]]


class Patches:
    """A snapshot of the loaded libraries, taken when it is made and at each `accept`."""

    def __init__(self) -> None:
        self.is_configured = False  # A library's own state has changed, as a call may change it.
        self._seen: dict[str, _Seen] = {}
        self._names: set[str] = set()
        self.accept()

    def accept(self) -> None:
        modules = sys.modules.copy()
        for name in modules.keys() - self._names:
            if name.partition(".")[0] != "hotdesk" and libraries.is_preloadable(name):
                self._seen[name] = _look_at(name, modules[name])
        for name, seen in list(self._seen.items()):
            if modules.get(name, self) is not seen.module:
                del self._seen[name]
        self._names = set(modules)
        self._addresses = [_native.addresses_in(seen.namespace) for seen in self._seen.values()]
        self._inner = self._inner_state()
        self._process = _process_state()

    def expect(self, *modules: str) -> None:
        """Marks modules as properly imported, as opposed to put in `sys.modules` by hand."""
        self._names.update(modules)

    def find(self) -> str | None:
        """Returns the name of something that has changed since the snapshot, or None."""
        modules = sys.modules.copy()
        if by_hand := [name for name in modules.keys() - self._names if not self._is_users(name)]:
            return f"sys.modules[{min(by_hand)!r}]"
        if _process_state() != self._process:
            return "the working folder, sys.argv or the import system"
        self.is_configured |= self._inner_state() != self._inner
        for (name, seen), addresses in zip(self._seen.items(), self._addresses, strict=True):
            if modules.get(name, self) is not seen.module:
                return f"sys.modules[{name!r}]"
            if key := self._find_in(name, seen, addresses):
                return f"{name}.{key}"
        return None

    def find_in_others(self) -> str | None:
        """Returns a patched name in a library that is not well known, or None."""
        for (name, seen), addresses in zip(self._seen.items(), self._addresses, strict=True):
            if not libraries.is_trusted(name) and (key := self._find_in(name, seen, addresses)):
                return f"{name}.{key}"
        return None

    def _is_users(self, module: str) -> bool:
        """Whether a module is in a package of the user's, whose import may have been under way."""
        package = module.partition(".")[0]
        return package in self._names and not libraries.is_preloadable(module)

    def _find_in(self, name: str, seen: _Seen, addresses: bytes) -> str | None:
        if _native.addresses_in(seen.namespace) == addresses:
            return None
        pointers = memoryview(addresses).cast("P").tolist()
        before = dict(zip(pointers[::2], pointers[1::2], strict=True))
        is_lazy = type(seen.module) is not ModuleType or "__getattr__" in seen.namespace
        for key, value in list(seen.namespace.items()):
            old = before.pop(id(key), None)
            if old == id(value) or key in _DRIFTING.get(name, ()) or _is_ours(value):
                continue
            if old is None and (is_lazy or key.startswith("__") or _is_module(value)):
                continue
            if not _declares_global(seen.namespace, key):
                return key
            self.is_configured |= not libraries.is_standard(name)
        return "(a name was deleted)" if before else None

    def _inner_state(self) -> list[object]:
        if self.is_configured:
            return []
        found: list[object] = []
        for seen in self._seen.values():
            if seen.inner or seen.lists:
                found += *map(_native.addresses_in, seen.inner), *map(len, seen.lists)
        return found


def _declares_global(namespace: dict[str, Any], name: str) -> bool:
    """Whether the module's own functions assign `name`, as they do to a cache or a setting."""
    try:
        with open(namespace["__file__"], "rb") as file:
            text = file.read()
    except (KeyError, TypeError, OSError):
        return False
    return bool(re.search(rb"\bglobal [\w, ]*\b%s\b" % re.escape(name.encode()), text))


def _is_module(value: object) -> bool:
    return issubclass(type(value), ModuleType)  # `isinstance` would ask a proxy.


def _is_ours(value: object) -> bool:
    function = value.__func__ if type(value) is MethodType else value
    return type(function) is FunctionType and function.__code__.co_filename.startswith(origins.OURS)


def _namespace(value: object) -> dict[Any, Any] | None:
    try:
        found = object.__getattribute__(value, "__dict__")
    except Exception:
        return None
    return found if type(found) is dict else None


def _look_at(name: str, module: object) -> _Seen:
    seen = _Seen(module, _namespace(module) or {}, [], [])
    for key, value in [] if libraries.is_trusted(name) else list(seen.namespace.items()):
        kind = type(value)
        if (
            key.startswith("__")
            or kind is FunctionType
            or _is_module(value)
            or value is sys.modules
        ):
            continue
        if issubclass(kind, type):
            if getattr(value, "__module__", None) == name:
                seen.inner.append(gc.get_referents(vars(value))[0])
        elif issubclass(kind, dict):
            seen.inner.append(value)
        elif kind in (list, set) and value is not sys.path:
            seen.lists.append(value)
        elif not libraries.is_standard(str(kind.__module__)) or kind.__module__ == "types":
            seen.inner.extend(filter(None, [_namespace(value)]))
    return seen


def _process_state() -> object:
    folder = os.stat(".")
    finders = [id(each) for each in sys.meta_path if not _is_our_finder(each)]
    return folder.st_dev, folder.st_ino, list(sys.argv), finders, len(sys.path_hooks)


def _is_our_finder(finder: object) -> bool:
    return str(getattr(finder, "__module__", "")).startswith("hotdesk.")
