"""Encodes any value as JSON, the way Ray Serve does.

The standard encoder's C code does the work, and asks us only about types that it does not know.
Those are matched by name, so that no library is imported for an app that does not use it.
"""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Awaitable, Callable
from types import GeneratorType
from typing import Any, NoReturn

from hotdesk.base.errors import UserError

Convert = Callable[[Any], Any]


class _Unsendable(UserError, TypeError):
    def __init__(self, value: Any) -> None:
        remedy = "Await it" if isinstance(value, Awaitable) else "Make it a list, a dict or text"
        super().__init__(f"a handler's {type(value).__name__} cannot be sent as JSON. {remedy}")


def _model(model: Any) -> Any:
    if hasattr(model, "model_dump"):
        return model.model_dump(mode="json", by_alias=True)
    return json.loads(model.json(by_alias=True))


def _fields(value: Any) -> dict[Any, Any]:
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    try:
        return dict(value)
    except (TypeError, ValueError, LookupError):
        if not hasattr(value, "__dict__"):
            raise _Unsendable(value) from None
    return _without_sqlalchemy(vars(value))


def _leave_for_second_pass(value: Any) -> NoReturn:
    raise _Unsendable(value)


def _without_sqlalchemy(fields: dict[Any, Any]) -> dict[Any, Any]:
    return {key: item for key, item in fields.items() if not str(key).startswith("_sa_")}


# Keyed by top-level package and class. The first listed class in a value's MRO decides.
_CONVERTERS: dict[str, Convert] = {
    "builtins.BaseException": str,
    "builtins.bytearray": bytearray.decode,
    "builtins.bytes": bytes.decode,
    "datetime.timedelta": lambda span: span.total_seconds(),
    "decimal.Decimal": lambda n: int(n) if n.is_finite() and n.as_tuple()[2] >= 0 else float(n),
    "enum.Enum": lambda member: member.value,
    "pandas.DataFrame": lambda frame: frame.to_dict(orient="records"),
    "pandas.Series": lambda series: series.to_dict(),
    "pydantic.BaseModel": _model,
    "re.Pattern": lambda pattern: pattern.pattern,
    **dict.fromkeys(("pandas.NAType", "pandas.NaTType"), lambda missing: None),
    **dict.fromkeys(("datetime.date", "datetime.time"), lambda moment: moment.isoformat()),
    **dict.fromkeys(("numpy.ndarray", "numpy.generic", "torch.Tensor"), lambda a: a.tolist()),
    **dict.fromkeys(("builtins.set", "builtins.frozenset", "collections.deque"), list),
    "builtins.generator": _leave_for_second_pass,  # A retry would find it used up.
    "sqlalchemy.InstanceState": _leave_for_second_pass,  # `_simplify` drops it from the row.
    "builtins.range": list,
    "numpy.longdouble": float,  # Its tolist() returns a longdouble again.
}
# Values from these packages are sent as str(value). Above all, that hides pydantic's secrets.
_TEXT_PACKAGES = "ipaddress", "pathlib", "pydantic", "pydantic_core", "uuid"


@functools.lru_cache(maxsize=256)
def _converter(cls: type) -> Convert:
    names = [(base.__module__.partition(".")[0], base.__name__) for base in cls.__mro__]
    for package, name in names:
        if convert := _CONVERTERS.get(f"{package}.{name}"):
            return convert
    return str if any(package in _TEXT_PACKAGES for package, _ in names) else _fields


def _convert(value: object) -> Any:
    cls: type = type(value)
    return _converter(cls)(value)


_ENCODER = json.JSONEncoder(separators=(",", ":"), default=_convert)


def encode(value: Any) -> bytes:
    with contextlib.suppress(TypeError, ValueError):
        return _ENCODER.encode(value).encode()
    # The encoder never calls `default` for keys, so retry after converting all in Python.
    return _ENCODER.encode(_simplify(value)).encode()


def _simplify(value: Any) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, dict):
        return {_simplify(key): _simplify(item) for key, item in _without_sqlalchemy(value).items()}
    if isinstance(value, list | tuple | GeneratorType):
        return [_simplify(item) for item in value]
    return _simplify(_convert(value))
