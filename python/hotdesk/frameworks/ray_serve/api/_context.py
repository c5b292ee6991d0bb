"""`serve.get_replica_context()`."""

from dataclasses import dataclass
from typing import Any

from hotdesk.spec.adapter import Replica
from hotdesk.worker import consumers


class RayServeException(Exception):
    pass


@dataclass(frozen=True)
class DeploymentID:
    name: str
    app_name: str

    def __str__(self) -> str:
        return f"Deployment(name={self.name!r}, app={self.app_name!r})"


@dataclass(frozen=True)
class ReplicaID:
    unique_id: str
    deployment_id: DeploymentID

    def __str__(self) -> str:
        of = self.deployment_id
        return f"Replica(id={self.unique_id!r}, deployment={of.name!r}, app={of.app_name!r})"


@dataclass(frozen=True)
class ReplicaRank:
    rank: int
    node_rank: int
    local_rank: int


class ReplicaContext:
    def __init__(self, replica: Replica) -> None:
        self.app_name, self.deployment = replica.app, replica.deployment
        self.replica_tag = str(replica.number)
        self.replica_id = ReplicaID(self.replica_tag, DeploymentID(self.deployment, self.app_name))
        self.rank = ReplicaRank(rank=replica.rank, node_rank=0, local_rank=replica.rank)
        self.world_size = replica.world_size
        self.route_prefix = replica.route_prefix
        self.resources = {"CPU": replica.settings["num_cpus"], "GPU": replica.settings["num_gpus"]}
        self.servable_object: Any = None
        self.was_asked_for = False  # The user's code has called get_replica_context().


_contexts: dict[int, ReplicaContext] = {}  # By consumer index.


def enter(replica: Replica) -> ReplicaContext:
    context = _contexts[consumers.index()] = ReplicaContext(replica)
    return context


def current() -> ReplicaContext | None:
    return _contexts.get(consumers.index())


def get_replica_context() -> ReplicaContext:
    if (context := current()) is None:
        raise RayServeException("serve.get_replica_context() works only inside a replica")
    context.was_asked_for = True
    return context
