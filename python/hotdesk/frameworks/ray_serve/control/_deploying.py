"""Deploys and deletes apps for `_session`, from a script or from a request in a replica."""

import os
import time
from dataclasses import dataclass, field, replace
from typing import Any

from hotdesk import spec
from hotdesk.frameworks.ray_serve.api._deployment import Application, Deployment
from hotdesk.frameworks.ray_serve.config import _missing, _options, _runtime_env
from hotdesk.frameworks.ray_serve.config._plan import Options, Plan
from hotdesk.frameworks.ray_serve.control import _status
from hotdesk.frameworks.ray_serve.control._shipping import Shipment
from hotdesk.scripts import server

# The options that Ray changes with no restart if a deployment keeps its `version`.
_IN_PLACE = "num_replicas", "autoscaling_config", "user_config"


@dataclass
class _Deployed:
    deployment: Deployment  # The ingress.
    plan: Plan
    shipment: Shipment  # Keeps the pickled app readable, for replicas that start later.
    at_s: float = field(default_factory=time.time)


@dataclass
class _Instance:
    """The options of the first `serve.start`, and what has been deployed since."""

    is_started: bool = False
    http: Options = field(default_factory=dict)
    has_proxy: bool = True
    logging_config: Options = field(default_factory=dict)
    deployed: dict[str, _Deployed] = field(default_factory=dict)
    failures: dict[str, _status.ApplicationStatusOverview] = field(default_factory=dict)


_instance = _Instance()


def start(proxy_location: Any, http: Options, logging_config: Options) -> None:
    """Starts the server. As in Ray, later calls change nothing."""
    global _instance
    location = proxy_location or http.get("location")
    has_proxy = (
        getattr(location, "value", location) not in _options.NO_PROXY
        and http.get("host", "") is not None
    )
    http = _options.HTTP({key: http[key] for key in http.keys() & _options.HTTP.keys})
    logging_config = _options.LOGGING(logging_config)
    if _instance.is_started:
        return
    server.start(
        spec.Http(
            host=http.get("host") or None,
            port=http.get("port", None if has_proxy else 0),
            keep_alive_s=http.get("keep_alive_timeout_s") or None,
            opens_early=True,
        )
    )
    _instance = _Instance(True, http, has_proxy, logging_config)


def deploy(apps: list[tuple[Application, Plan]]) -> None:
    """Deploys all of the apps, or none."""
    start(None, {}, {})
    pending: dict[str, _Deployed] = {}
    try:
        for application, plan in apps:
            pending[plan.name] = _prepare(application, plan)
        manifests = [_manifest(each) for each in pending.values()]
        server.deploy(manifests, place=os.path.relpath(_missing.caller()))
    except server.ServerError as error:
        for name, each in pending.items():
            _instance.failures[name] = _status.of_failure(each.deployment.name, str(error))
        raise RuntimeError(f"Deploying application {', '.join(pending)} failed: {error}") from None
    _instance.deployed.update(pending)
    for name in pending:
        _instance.failures.pop(name, None)


def _prepare(application: Application, plan: Plan) -> _Deployed:
    ingress, before = application.deployment, _instance.deployed.get(plan.name)
    if not _instance.has_proxy:
        plan.route = {"route_prefix": None}
    if before and _is_same_version(before.deployment, ingress):
        changes = {key: ingress.given.get(key, _options.DEFAULTS.get(key)) for key in _IN_PLACE}
        if changes["autoscaling_config"]:
            del changes["num_replicas"]
        changes.update(name=ingress.name, place=ingress.name)
        plan = replace(before.plan, route=plan.route, overrides=[changes])
        return _Deployed(ingress, plan, before.shipment)
    shipment = Shipment(application, is_held_here=server.is_own())
    plan.shipment = shipment.label
    plan.root_path = _instance.http.get("root_path", "")
    plan.request_timeout_s = _instance.http.get("request_timeout_s", 0)
    plan.logging_config = plan.logging_config or _instance.logging_config
    return _Deployed(ingress, plan, shipment)


def _is_same_version(old: Deployment, new: Deployment) -> bool:
    """Whether no restart is needed. Keeping `version` promises the same code and arguments."""

    def fixed(deployment: Deployment) -> Options:
        return {key: value for key, value in deployment.given.items() if key not in _IN_PLACE}

    return "version" in new.given and fixed(old) == fixed(new)


def _manifest(deployed: _Deployed) -> spec.AppManifest:
    plan, ingress = deployed.plan, deployed.deployment
    _runtime_env.install(plan)
    env = _runtime_env.merge(plan.runtime_env, _runtime_env.of_deployment(ingress.given))
    template = plan.template(_runtime_env.variables(plan, env), ingress.given["ray_actor_options"])
    return spec.AppManifest(name=plan.name, template=template)


def delete(name: str) -> None:
    server.delete(name)
    _instance.failures.pop(name, None)
    _instance.deployed.pop(name, None)


def shutdown() -> None:
    """Stops the server if this process started it. Otherwise deletes all of the server's apps."""
    global _instance
    if server.is_own():
        server.stop()
    else:
        for app in server.status()["apps"]:
            server.delete(app["name"])
    _instance = _Instance()


def status(node_id: str) -> _status.ServeStatus:
    found = _status.of_server(server.status(), node_id)
    found.applications = {**_instance.failures, **found.applications}
    for name in _instance.deployed.keys() & found.applications:
        found.applications[name].last_deployed_time_s = _instance.deployed[name].at_s
    return found


def deployed_ingress(name: str) -> Deployment | None:
    """Returns an app's ingress, with its class, if this process has deployed it."""
    found = _instance.deployed.get(name)
    return found.deployment if found else None
