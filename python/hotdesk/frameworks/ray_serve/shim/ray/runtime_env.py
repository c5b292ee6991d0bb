"""A `runtime_env` as an object. It is checked where it is used."""

from typing import Any


class RuntimeEnv(dict[str, Any]):
    def to_dict(self) -> dict[str, Any]:
        return dict(self)
