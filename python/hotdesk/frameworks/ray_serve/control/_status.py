"""`serve.status()`: the server's /status, in Ray's words."""

import enum
from collections import Counter
from dataclasses import dataclass, field
from typing import Any


def _enum(name: str, *members: str) -> Any:
    """Returns an enum of strings, in which each member's value is its name."""
    return enum.Enum(name, {member: member for member in members}, type=str, module=__name__)


ApplicationStatus = _enum(
    "ApplicationStatus",
    *("NOT_STARTED", "DEPLOYING", "DEPLOY_FAILED", "RUNNING", "UNHEALTHY", "DELETING"),
)
DeploymentStatus = _enum(
    "DeploymentStatus",
    *("UPDATING", "HEALTHY", "UNHEALTHY", "DEPLOY_FAILED", "UPSCALING", "DOWNSCALING"),
)
DeploymentStatusTrigger = _enum(
    "DeploymentStatusTrigger",
    *("UNSPECIFIED", "CONFIG_UPDATE_STARTED", "CONFIG_UPDATE_COMPLETED", "UPSCALE_COMPLETED"),
    *("DOWNSCALE_COMPLETED", "AUTOSCALING", "REPLICA_STARTUP_FAILED", "HEALTH_CHECK_FAILED"),
    *("INTERNAL_ERROR", "DELETING"),
)
ReplicaState = _enum(
    "ReplicaState", "STARTING", "UPDATING", "RECOVERING", "RUNNING", "STOPPING", "PENDING_MIGRATION"
)
ProxyStatus = _enum("ProxyStatus", "STARTING", "HEALTHY", "UNHEALTHY", "DRAINING", "DRAINED")


@dataclass
class DeploymentStatusOverview:
    status: enum.Enum
    status_trigger: enum.Enum
    replica_states: dict[enum.Enum, int]
    message: str


@dataclass
class ApplicationStatusOverview:
    status: enum.Enum
    message: str
    last_deployed_time_s: float
    deployments: dict[str, DeploymentStatusOverview]


@dataclass
class ServeStatus:
    proxies: dict[str, enum.Enum] = field(default_factory=dict)
    applications: dict[str, ApplicationStatusOverview] = field(default_factory=dict)
    target_capacity: float | None = None


_APP_STATES = {
    "starting": ApplicationStatus.DEPLOYING,
    "updating": ApplicationStatus.DEPLOYING,
    "serving": ApplicationStatus.RUNNING,
    "unhealthy": ApplicationStatus.UNHEALTHY,
    "stopping": ApplicationStatus.DELETING,
}
# A parked replica is reported as RUNNING, since it wakes when it is needed.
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
    state, why = DeploymentStatus, DeploymentStatusTrigger
    if app_state == "stopping":
        status, trigger = state.UPDATING, why.DELETING
    elif app_state in ("starting", "updating"):
        status, trigger = state.UPDATING, why.CONFIG_UPDATE_STARTED
    elif deployment["failed_starts"] and not states[ReplicaState.RUNNING]:
        status, trigger = state.UNHEALTHY, why.REPLICA_STARTUP_FAILED
    elif states[ReplicaState.STARTING]:
        status, trigger = state.UPSCALING, why.AUTOSCALING
    elif states[ReplicaState.STOPPING]:
        status, trigger = state.DOWNSCALING, why.AUTOSCALING
    else:
        status, trigger = state.HEALTHY, why.CONFIG_UPDATE_COMPLETED
    return DeploymentStatusOverview(
        status, trigger, dict(states), deployment["waits_because"] or ""
    )


def of_failure(deployment: str, message: str) -> ApplicationStatusOverview:
    """Returns the status of an app that never started. The server forgets those; Ray lists them."""
    trigger = DeploymentStatusTrigger.REPLICA_STARTUP_FAILED
    failed = DeploymentStatusOverview(DeploymentStatus.DEPLOY_FAILED, trigger, {}, message)
    return ApplicationStatusOverview(
        ApplicationStatus.DEPLOY_FAILED, message, 0.0, {deployment: failed}
    )
