"""`ray.util.metrics`, under the names that Ray exports."""

import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from hotdesk.frameworks.ray_serve.api import _context
from hotdesk.worker.replica import metrics

__all__ = ["Counter", "Gauge", "Histogram"]

_Tags = dict[str, str]
_T = TypeVar("_T")
_Self = TypeVar("_Self", bound="Metric")


class Metric:
    def __init__(
        self, name: str, description: str = "", tag_keys: tuple[str, ...] | None = None
    ) -> None:
        tag_keys = tag_keys or ()
        if not name:
            raise ValueError("a metric needs a name")
        if not isinstance(tag_keys, tuple) or not all(isinstance(key, str) for key in tag_keys):
            raise TypeError(f"tag_keys must be a tuple of strings, not {tag_keys!r}")
        self._name, self._description, self._tag_keys = name, description, tag_keys
        self._default_tags: _Tags = {}

    @property
    def info(self) -> dict[str, Any]:
        return {
            "name": self._name,
            "description": self._description,
            "tag_keys": self._tag_keys,
            "default_tags": self._default_tags,
        }

    def set_default_tags(self: _Self, default_tags: _Tags) -> _Self:
        if unknown := [key for key in default_tags if key not in self._tag_keys]:
            raise ValueError(f"{self._name} has no tag {unknown[0]!r}. Add it to tag_keys")
        self._default_tags = _checked(default_tags)
        return self

    def _declare(self, kind: Callable[..., _T], suffix: str = "", **options: Any) -> _T | None:
        """Creates the metric. As in Ray, a name that Prometheus would refuse only warns."""
        name = f"ray_{self._name.replace(':', '_').removesuffix(suffix)}{suffix}"
        try:
            return kind(name, self._description, **options)
        except ValueError as error:
            warnings.warn(f"{error}. It will not be recorded", stacklevel=3)
            return None

    def _implied_tags(self) -> _Tags:
        return {}

    def _labels(self, tags: _Tags | None) -> _Tags:
        given = {**self._default_tags, **_checked(tags or {})}
        labels = self._implied_tags() | {key: given[key] for key in self._tag_keys if key in given}
        if missing := [key for key in self._tag_keys if key not in labels]:
            raise ValueError(f"{self._name} needs a value for the tags {', '.join(missing)}")
        return labels


class Counter(Metric):
    def __init__(
        self, name: str, description: str = "", tag_keys: tuple[str, ...] | None = None
    ) -> None:
        super().__init__(name, description, tag_keys)
        self._metric = self._declare(metrics.Counter, "_total")

    def inc(self, value: float = 1.0, tags: _Tags | None = None) -> None:
        if _number(value) <= 0:
            raise ValueError(f"a counter goes up by more than 0, not by {value}")
        if self._metric:
            self._metric.add(value, self._labels(tags))


class Gauge(Metric):
    def __init__(
        self, name: str, description: str = "", tag_keys: tuple[str, ...] | None = None
    ) -> None:
        super().__init__(name, description, tag_keys)
        self._metric = self._declare(metrics.Gauge, merge="max")

    def set(self, value: float | None, tags: _Tags | None = None) -> None:
        if value is not None and self._metric:
            self._metric.set(_number(value), self._labels(tags))

    def _implied_tags(self) -> _Tags:
        """Gives each replica its own series, tagged by rank: unlike replica ids, ranks are few."""
        context = _context.current()
        return {**deployment_tags(), "replica": str(context.rank.rank)} if context else {}


class Histogram(Metric):
    def __init__(
        self,
        name: str,
        description: str = "",
        boundaries: list[float] | None = None,
        tag_keys: tuple[str, ...] | None = None,
    ) -> None:
        super().__init__(name, description, tag_keys)
        if boundaries is None or not len(boundaries) or min(boundaries) <= 0:
            raise ValueError(f"{name} needs boundaries, all above 0, as in boundaries=[1.0, 2.0]")
        self.boundaries = boundaries
        self._metric = self._declare(metrics.Histogram, bounds=boundaries)

    @property
    def info(self) -> dict[str, Any]:
        return {**super().info, "boundaries": self.boundaries}

    def observe(self, value: float, tags: _Tags | None = None) -> None:
        if self._metric:
            self._metric.observe(_number(value), self._labels(tags))


def deployment_tags() -> _Tags:
    context = _context.current()
    return {"application": context.app_name, "deployment": context.deployment} if context else {}


def _number(value: object) -> float:
    if not isinstance(value, int | float):
        raise TypeError(f"a metric takes an int or a float, not a {type(value).__name__}")
    return value


def _checked(tags: _Tags) -> _Tags:
    if not all(isinstance(value, str) for value in tags.values()):
        raise TypeError(f"the values of tags must be strings, unlike those in {tags}")
    return tags
