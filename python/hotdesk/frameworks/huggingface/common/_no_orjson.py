"""Stands in for orjson from Python 3.15 on, where it has no wheel and so is not a dependency."""

import dataclasses
import datetime
import enum
import json
import uuid
from collections.abc import Callable
from typing import Any

OPT_SERIALIZE_NUMPY = 0
loads = json.loads


def dumps(result: object, default: Callable[[Any], object], _option: int) -> bytes:
    def convert(value: Any) -> object:
        if type(value).__module__ == "numpy":  # Convert float32 via text, to avoid extra digits.
            return (value.astype(str).astype(float) if value.dtype == "f4" else value).tolist()
        if dataclasses.is_dataclass(value):
            return dataclasses.asdict(value)  # type: ignore[arg-type]
        if isinstance(value, datetime.date | datetime.time):
            return value.isoformat()
        if isinstance(value, uuid.UUID):
            return str(value)
        return value.value if isinstance(value, enum.Enum) else default(value)

    # `json` writes NaN, which is not JSON. Reading it back turns that into null.
    plain = json.loads(json.dumps(result, default=convert), parse_constant=lambda _: None)
    return json.dumps(plain, separators=(",", ":"), ensure_ascii=False).encode()
