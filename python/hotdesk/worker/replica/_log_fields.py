"""Tells `output` which replica and which request each log line belongs to."""

from typing import Any

from hotdesk.base import output
from hotdesk.spec.adapter import Replica
from hotdesk.worker import consumers, requests

_fields: dict[int, dict[str, Any]] = {}  # By consumer index.


def register(replica: Replica) -> None:
    """Attributes the lines of the calling thread's consumer to `replica`."""
    fields = {"app": replica.app, "deployment": replica.deployment, "replica": replica.number}
    _fields[consumers.index()] = fields
    output.identify = _identify


def _identify() -> dict[str, Any]:
    if not (fields := _fields.get(consumers.index())):
        return {}
    return {**fields, "request_id": found} if (found := requests.current_id()) else fields
