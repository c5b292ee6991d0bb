"""Copies the values that Ray would copy by sending them to another process."""

import collections
import copy
import dataclasses
import gc
import sys
import types
from typing import Any, TypeVar

Value = TypeVar("Value")

_CONTAINERS = {
    *(dict, list, set, tuple, types.SimpleNamespace),
    *(collections.OrderedDict, collections.defaultdict, collections.deque, collections.Counter),
}
_SCALARS = {str, bytes, int, float, bool, type(None)}


def copy_of_data(value: Value) -> Value:
    """Copies containers, dataclasses and pydantic models, at any depth.

    Any other object is shared, so a model is not in memory twice, and a lock is no error.
    """
    kept: dict[int, Any] = {}
    seen: set[int] = set()
    waiting: list[Any] = [value]
    while waiting:
        if id(each := waiting.pop()) in seen:
            continue
        seen.add(id(each))
        if _is_data(type(each)):
            waiting += (part for part in gc.get_referents(each) if type(part) not in _SCALARS)
        else:
            kept[id(each)] = each
    return copy.deepcopy(value, kept)


def copy_of_all(value: Value) -> Value:
    """Copies everything but modules, which Ray sends by name."""
    return copy.deepcopy(value, {id(module): module for module in list(sys.modules.values())})


def _is_data(kind: type) -> bool:
    return kind in _CONTAINERS or dataclasses.is_dataclass(kind) or hasattr(kind, "parse_obj")
