"""JSON as the container's orjson reads and writes it, also where that is not installed."""

import dataclasses
import datetime
import enum
import json
import math
import sys
import uuid
from collections.abc import Callable
from typing import Any, NoReturn

try:
    import orjson
except ImportError:
    _HAS_ORJSON = False
else:
    _HAS_ORJSON = True

Simplify = Callable[[Any], object]


def loads(text: bytes | str) -> Any:
    """Raises ValueError. Bytes must be plain UTF-8."""
    if _HAS_ORJSON:
        return orjson.loads(text)
    try:
        return json.loads(text if isinstance(text, str) else text.decode(), parse_constant=_refuse)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def dumps(value: object, simplify: Simplify) -> bytes:
    """Raises TypeError, as `simplify` does for a value that it does not know either."""
    if _HAS_ORJSON:
        return orjson.dumps(value, simplify, orjson.OPT_SERIALIZE_NUMPY)
    try:
        plain = _plain(value, simplify)
        return json.dumps(plain, separators=(",", ":"), ensure_ascii=False).encode()
    except (RecursionError, UnicodeError) as error:
        raise TypeError(error) from None


def _refuse(word: str) -> NoReturn:
    raise ValueError(f"JSON has no {word}")


def _plain(value: Any, simplify: Simplify) -> object:
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.ndarray | numpy.generic):
        # By way of text, so that a float32 keeps its few digits.
        value = (value.astype(str).astype(float) if value.dtype == "f4" else value).tolist()
    match value:
        case enum.Enum():
            return _plain(value.value, simplify)
        case None | str() | int():
            return value
        case float():
            return value if math.isfinite(value) else None
        case list() | tuple():
            return [_plain(item, simplify) for item in value]
        case dict() if all(isinstance(key, str) for key in value):
            return {key: _plain(item, simplify) for key, item in value.items()}
        case dict():
            raise TypeError("Dict key must be str")
        case datetime.date() | datetime.time():
            return value.isoformat()
        case uuid.UUID():
            return str(value)
    if dataclasses.is_dataclass(value):
        names = (field.name for field in dataclasses.fields(value))
        return {name: _plain(getattr(value, name), simplify) for name in names if name[0] != "_"}
    return _plain(simplify(value), simplify)
