"""`serve.status()`: the server's /status, in Ray's words."""

import enum
from collections import Counter
from dataclasses import dataclass, field
from typing import Any


class _Word(str, enum.Enum):
    @staticmethod
    def _generate_next_value_(name: str, *_: Any) -> str:
        return name


class ApplicationStatus(_Word):
    NOT_STARTED = enum.auto()
    DEPLOYING = enum.auto()
    DEPLOY_FAILED = enum.auto()
    RUNNING = enum.auto()
    UNHEALTHY = enum.auto()
    DELETING = enum.auto()


class DeploymentStatus(_Word):
    UPDATING = enum.auto()
    HEALTHY = enum.auto()
    UNHEALTHY = enum.auto()
    DEPLOY_FAILED = enum.auto()
    UPSCALING = enum.auto()
    DOWNSCALING = enum.auto()


class DeploymentStatusTrigger(_Word):
    UNSPECIFIED = enum.auto()
    CONFIG_UPDATE_STARTED = enum.auto()
    CONFIG_UPDATE_COMPLETED = enum.auto()
    UPSCALE_COMPLETED = enum.auto()
    DOWNSCALE_COMPLETED = enum.auto()
    AUTOSCALING = enum.auto()
    REPLICA_STARTUP_FAILED = enum.auto()
    HEALTH_CHECK_FAILED = enum.auto()
    INTERNAL_ERROR = enum.auto()
    DELETING = enum.auto()


class ReplicaState(_Word):
    STARTING = enum.auto()
    UPDATING = enum.auto()
    RECOVERING = enum.auto()
    RUNNING = enum.auto()
    STOPPING = enum.auto()
    PENDING_MIGRATION = enum.auto()


class ProxyStatus(_Word):
    STARTING = enum.auto()
    HEALTHY = enum.auto()
    UNHEALTHY = enum.auto()
    DRAINING = enum.auto()
    DRAINED = enum.auto()


@dataclass
class DeploymentStatusOverview:
    status: DeploymentStatus
    status_trigger: DeploymentStatusTrigger
    replica_states: dict[ReplicaState, int]
    message: str


@dataclass
class ApplicationStatusOverview:
    status: ApplicationStatus
    message: str
    last_deployed_time_s: float
    deployments: dict[str, DeploymentStatusOverview]


@dataclass
class ServeStatus:
    proxies: dict[str, ProxyStatus] = field(default_factory=dict)
    applications: dict[str, ApplicationStatusOverview] = field(default_factory=dict)
    target_capacity: float | None = None


_APP_STATES = {
    "starting": ApplicationStatus.DEPLOYING,
    "updating": ApplicationStatus.DEPLOYING,
    "serving": ApplicationStatus.RUNNING,
    "unhealthy": ApplicationStatus.UNHEALTHY,
    "stopping": ApplicationStatus.DELETING,
}
# A parked replica still counts as one, and wakes when it is needed.
_REPLICA_STATES = {
    "starting": ReplicaState.STARTING,
    "awake": ReplicaState.RUNNING,
    "parked": ReplicaState.RUNNING,
    "draining": ReplicaState.STOPPING,
}


def of_server(server: dict[str, Any], node_id: str) -> ServeStatus:
    proxy = ProxyStatus.DRAINING if server.get("state") == "stopping" else ProxyStatus.HEALTHY
    return ServeStatus(
        proxies={node_id: proxy} if "state" in server else {},
        applications={app["name"]: _of_app(app) for app in server["apps"]},
    )


def _of_app(app: dict[str, Any]) -> ApplicationStatusOverview:
    deployments = {each["name"]: _of_deployment(each, app["state"]) for each in app["deployments"]}
    status, message = _APP_STATES[app["state"]], app["message"] or ""
    if status is ApplicationStatus.RUNNING and message:  # An update failed, and was undone.
        status = ApplicationStatus.DEPLOY_FAILED
    return ApplicationStatusOverview(status, message, 0.0, deployments)


def _of_deployment(deployment: dict[str, Any], app_state: str) -> DeploymentStatusOverview:
    states = Counter(_REPLICA_STATES[replica["state"]] for replica in deployment["replicas"])
    word, why = DeploymentStatus, DeploymentStatusTrigger
    if app_state == "stopping":
        status, trigger = word.UPDATING, why.DELETING
    elif app_state in ("starting", "updating"):
        status, trigger = word.UPDATING, why.CONFIG_UPDATE_STARTED
    elif deployment["failed_starts"] and not states[ReplicaState.RUNNING]:
        status, trigger = word.UNHEALTHY, why.REPLICA_STARTUP_FAILED
    elif states[ReplicaState.STARTING]:
        status, trigger = word.UPSCALING, why.AUTOSCALING
    elif states[ReplicaState.STOPPING]:
        status, trigger = word.DOWNSCALING, why.AUTOSCALING
    else:
        status, trigger = word.HEALTHY, why.CONFIG_UPDATE_COMPLETED
    return DeploymentStatusOverview(
        status, trigger, dict(states), deployment["waits_because"] or ""
    )


def of_failure(deployment: str, message: str) -> ApplicationStatusOverview:
    """The server forgets an app that never started, and Ray does not."""
    trigger = DeploymentStatusTrigger.REPLICA_STARTUP_FAILED
    failed = DeploymentStatusOverview(DeploymentStatus.DEPLOY_FAILED, trigger, {}, message)
    return ApplicationStatusOverview(
        ApplicationStatus.DEPLOY_FAILED, message, 0.0, {deployment: failed}
    )
