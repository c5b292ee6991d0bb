"""Detects changes to the state that a handler shares between its requests.

A snapshot has the attributes of its object and class, the globals and closures of its
functions, the containers and user-defined objects that those hold, and the settings of models,
tokenizers and pipelines. The smallest are searched first, so a large table cannot use up the limit.
"""

import functools
import heapq
import inspect
import sys
import threading
import types
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hotdesk.base import origins

_WATCHED_MAX = 256
_ITEMS_MAX = 1024  # A larger container has only its length watched.
_DEPTH_MAX = 3

_ABSENT = object()
_SCALARS = frozenset((type(None), bool, int, float, str, bytes))
_PARTS = "model", "tokenizer", "config", "generation_config"  # Watched on a library's object.
# The classes whose plain values are watched, by the ends of their names. A diffusers pipeline keeps
# a call's arguments on itself. A transformers pipeline is left out, since it counts its calls.
_WITH_SETTINGS = {
    "transformers": ("Tokenizer", "TokenizerFast", "Backend", "Config"),
    "diffusers": ("Pipeline",),
}
_LOCK, _RLOCK = type(threading.Lock()), type(threading.RLock())


@dataclass
class _Watched:
    """A watched object or container, with a shallow copy of its contents."""

    prefix: str  # Begins the name of each item in a message.
    target: Any
    copy: Any  # A dict, a list or a length.
    depth: int
    has_attributes: bool = False  # `target` is an object, not a container.
    is_library: bool = False  # A library's object, of which only `_PARTS` are watched.
    has_settings: bool = False  # A library's object whose plain values are watched too.

    def read(self) -> Any:
        if isinstance(self.target, types.CellType):
            return {"": _read_cell(self.target)}
        contents = vars(self.target) if self.has_attributes else self.target
        if len(contents) > _ITEMS_MAX and not self.has_attributes:
            return len(contents)
        # Copy in C, so that no subclass's iterator runs and no other thread changes the dict.
        if isinstance(contents, dict):
            return dict(dict.items(contents))
        return contents.copy() if isinstance(contents, types.MappingProxyType) else list(contents)

    def watches(self, key: Any, value: Any) -> bool:
        if not self.is_library:
            return not _is_dunder(key)
        return key in _PARTS or (self.has_settings and type(value) in (*_SCALARS, list, tuple))

    def write(self, key: Any, value: Any) -> None:
        if isinstance(self.target, types.CellType):
            self.target.cell_contents = None if value is _ABSENT else value
        elif key is _ABSENT:
            self.target.clear()
            (self.target.update if isinstance(self.target, set) else self.target.extend)(value)
        elif isinstance(self.target, type):
            delattr(self.target, key) if value is _ABSENT else setattr(self.target, key, value)
        else:
            contents = vars(self.target) if self.has_attributes else self.target
            contents.pop(key, None) if value is _ABSENT else contents.update({key: value})


@dataclass
class Change:
    name: str
    watched: _Watched
    key: Any  # _ABSENT for all the contents.
    old: Any
    new: Any

    @property
    def overwrites(self) -> bool:
        return self.old is not _ABSENT


@contextmanager
def undone(changes: list[Change]) -> Iterator[None]:
    """Restores the old values for a while, except in a container too large to have been copied."""
    possible = [c for c in changes if c.key is not _ABSENT or type(c.old) is type(c.new) is list]
    for change in possible:
        change.watched.write(change.key, change.old)
    try:
        yield
    finally:
        for change in possible:
            change.watched.write(change.key, change.new)


class Snapshot:
    def __init__(self, owner: object) -> None:
        self._watched: list[_Watched] = []
        self._locks: list[tuple[str, Any]] = []
        self._seen: set[int] = set()
        self._unsearched: list[tuple[int, int]] = []  # A heap of sizes and indexes in `_watched`.
        self._add_owner(owner)
        while self._unsearched and len(self._watched) < _WATCHED_MAX:
            self._add_contents(self._watched[heapq.heappop(self._unsearched)[1]])

    def _add_owner(self, owner: object) -> None:
        while isinstance(owner, functools.partial):
            owner = owner.func
        if inspect.ismethod(owner):
            self._add_function(owner.__func__)
            owner = owner.__self__
        if inspect.isfunction(owner):
            self._add_function(owner)
            return
        self._watch("self.", owner, 0, has_attributes=True)
        for cls in filter(_is_users, type(owner).__mro__):
            self._watch(f"{cls.__name__}.", cls, 1, has_attributes=True)
            for function in filter(inspect.isfunction, [*vars(cls).values()]):
                self._add_function(function)

    def find_held_lock(self) -> str | None:
        return next((name for name, lock in self._locks if _may_be_held(lock)), None)

    def find_changes(self) -> list[Change]:
        return [change for watched in self._watched for change in _compare(watched)]

    def _add_function(self, function: Any) -> None:
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            self._watch(name, cell, 1)
        if not origins.is_library(function.__code__.co_filename):
            self._watch("the global ", function.__globals__, 0)
        if inspect.isfunction(wrapped := getattr(function, "__wrapped__", None)):
            self._add_function(wrapped)

    def _watch(self, prefix: str, target: Any, depth: int, **kind: bool) -> None:
        if id(target) in self._seen or len(self._watched) == _WATCHED_MAX:
            return
        if kind.get("has_attributes") and not hasattr(target, "__dict__"):
            return
        self._seen.add(id(target))
        watched = _Watched(prefix, target, None, depth, **kind)
        watched.copy = watched.read()
        if not isinstance(watched.copy, int):
            heapq.heappush(self._unsearched, (len(watched.copy), len(self._watched)))
        self._watched.append(watched)

    def _add_contents(self, watched: _Watched) -> None:
        if watched.is_library:
            for part in _PARTS:
                self._add_value(_name(watched, part), watched.copy.get(part), watched.depth)
        elif watched.depth < _DEPTH_MAX:
            is_dict = isinstance(watched.copy, dict)
            for key, value in watched.copy.items() if is_dict else enumerate(watched.copy):
                if type(value) not in _SCALARS and not _is_dunder(key):
                    self._add_value(_name(watched, key), value, watched.depth + 1)

    def _add_value(self, name: str, value: Any, depth: int) -> None:
        kind = type(value)
        if issubclass(kind, _LOCK | _RLOCK | threading.Semaphore | threading.Condition):
            self._locks.append((name, value))
        elif issubclass(kind, dict | list | set | deque):
            self._watch(name, value, depth)
        elif kind is types.SimpleNamespace or _is_users(kind):
            self._watch(f"{name}.", value, depth, has_attributes=True)
        elif endings := _WITH_SETTINGS.get(str(kind.__module__).partition(".")[0]):
            how = {"is_library": True, "has_settings": kind.__name__.endswith(endings)}
            self._watch(f"{name}.", value, depth, has_attributes=True, **how)


def _compare(watched: _Watched) -> Iterator[Change]:
    old, new = watched.copy, watched.read()
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old.keys() | new.keys():
            before, after = old.get(key, _ABSENT), new.get(key, _ABSENT)
            if not _is_same(before, after) and watched.watches(key, after):
                name = _name(watched, key) if _has_names(watched) else watched.prefix
                yield Change(name, watched, key, before, after)
    elif isinstance(old, list) and isinstance(new, list):
        if len(old) != len(new) or not all(map(_is_same, old, new)):
            yield Change(watched.prefix, watched, _ABSENT, old, new)
    elif old != new:
        yield Change(watched.prefix, watched, _ABSENT, old, new)


def _has_names(watched: _Watched) -> bool:
    """Whether items are named in messages. A dict's are not: its keys may come from clients."""
    return watched.prefix.endswith((".", " "))


def _name(watched: _Watched, key: Any) -> str:
    if _has_names(watched):
        return f"{watched.prefix}{key}"
    return watched.prefix if key == "" else f"{watched.prefix}[...]"


def _is_dunder(key: Any) -> bool:
    return type(key) is str and key.startswith("__") and key.endswith("__")


def _is_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and type(old) in _SCALARS and old == new)


def _read_cell(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _ABSENT


def _may_be_held(lock: Any) -> bool:
    if isinstance(lock, threading.Semaphore):  # Assume so: enough requests exhaust any semaphore.
        return True
    return bool(lock.locked() if isinstance(lock, _LOCK) else lock._is_owned())


def _is_users(cls: type) -> bool:
    return _is_users_package(str(cls.__module__).partition(".")[0])


@functools.lru_cache(1024)
def _is_users_package(name: str) -> bool:
    """Whether a package is the user's. An unloaded one is: its classes came in a pickled script."""
    if name == "__main__" or name not in sys.modules:
        return True
    file = getattr(sys.modules[name], "__file__", None)
    if file is None:  # Built in, or a folder with no __init__.py.
        return not all(map(origins.is_library, getattr(sys.modules[name], "__path__", ())))
    # A library may be installed anywhere, so also look for its .dist-info folder.
    is_installed = any(Path(file).parent.parent.glob(f"{name}-*.dist-info"))
    return not (origins.is_library(file) or is_installed or name in ("hotdesk", "transformers"))
