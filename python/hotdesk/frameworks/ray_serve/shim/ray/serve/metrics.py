"""`serve.metrics`: those of `ray.util.metrics`, tagged with their app and deployment."""

from hotdesk.frameworks.ray_serve.api import _context

from ..util import metrics

__all__ = ["Counter", "Gauge", "Histogram"]


class _Tagged(metrics.Metric):
    def _implied_tags(self) -> dict[str, str]:
        tags = super()._implied_tags() | metrics.deployment_tags()
        if "route" in self._tag_keys:
            context = _context.current()
            tags["route"] = (context.route_prefix or "/") if context else ""
        return tags


class Counter(_Tagged, metrics.Counter):
    pass


class Gauge(_Tagged, metrics.Gauge):
    pass


class Histogram(_Tagged, metrics.Histogram):
    pass
