"""`ray.put` and `ray.get`. A reference just holds its value, which forked replicas share."""

from collections.abc import Generator
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class ObjectRef(Generic[Value]):
    def __init__(self, value: Value) -> None:
        self._value = value

    def __await__(self) -> Generator[Any, None, Value]:
        yield from ()
        return self._value


def put(value: Value) -> ObjectRef[Value]:
    return ObjectRef(value)


def get(object_refs: Any, *, timeout: float | None = None) -> Any:
    if isinstance(object_refs, list):
        return [get(reference) for reference in object_refs]
    if not isinstance(object_refs, ObjectRef):
        raise ValueError(f"ray.get() takes an ObjectRef or a list of them, not {object_refs!r}")
    return object_refs._value


def wait(
    ray_waitables: list[Any], *, num_returns: int = 1, **options: Any
) -> tuple[list[Any], list[Any]]:
    return ray_waitables[:num_returns], ray_waitables[num_returns:]
