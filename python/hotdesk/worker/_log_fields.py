"""Tells `output` which replica and which request each log line belongs to."""

from typing import Any

from hotdesk.worker import members, output, requests
from hotdesk.worker.adapter import Replica

_fields: dict[int, dict[str, Any]] = {}  # By consumer index.


def register(replica: Replica) -> None:
    """Attributes the lines of the calling thread's consumer to `replica`."""
    fields = {"app": replica.app, "deployment": replica.deployment, "replica": replica.number}
    _fields[members.index()] = fields
    output.identify = _identify


def _identify() -> dict[str, Any]:
    if not (fields := _fields.get(members.index())):
        return {}
    return {**fields, "request_id": found} if (found := requests.current_id()) else fields
