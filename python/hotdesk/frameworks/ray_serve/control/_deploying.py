"""`serve.run` and its kin, in a process that can change the server: a script, or a request."""

import os
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from hotdesk import spec
from hotdesk.config import checks
from hotdesk.frameworks.ray_serve.api._deployment import Application, Deployment
from hotdesk.frameworks.ray_serve.config import _missing, _options, _runtime_env
from hotdesk.frameworks.ray_serve.config._plan import Options, Plan
from hotdesk.frameworks.ray_serve.control import _status
from hotdesk.frameworks.ray_serve.control._shipping import Shipment
from hotdesk.scripts import server

# What Ray changes in place, where a deployment keeps its `version`.
_LIVE_OPTIONS = "num_replicas", "autoscaling_config", "user_config"

_ORDER = checks.Table(
    {"name": checks.text, "route_prefix": checks.route_prefix, "logging_config": _options.LOGGING},
    nullable=("route_prefix",),
)


@dataclass(frozen=True)
class Order:
    application: Application
    name: str
    route: Options  # Like `Plan.route`.
    logging_config: Options


@dataclass
class _Deployed:
    deployment: Deployment  # The ingress.
    plan: Plan
    shipment: Shipment
    at_s: float = field(default_factory=time.time)


@dataclass
class _Instance:
    """What one `serve.start` settles, and what has been deployed since."""

    http: Options = field(default_factory=dict)
    has_proxy: bool = True
    logging_config: Options = field(default_factory=dict)
    deployed: dict[str, _Deployed] = field(default_factory=dict)
    failures: dict[str, _status.ApplicationStatusOverview] = field(default_factory=dict)


_instances: list[_Instance] = []  # One, or none before `start`.


def start(http: Options, *, has_proxy: bool = True, logging_config: Options | None = None) -> None:
    """As in Ray, the first start wins."""
    if _instances:
        return
    server.start(
        spec.Http(
            host=http.get("host") or None,
            port=http.get("port", None if has_proxy else 0),
            keep_alive_s=http.get("keep_alive_timeout_s") or None,
            opens_early=True,
        )
    )
    _instances.append(_Instance(http, has_proxy, logging_config or {}))


def deploy(orders: Sequence[Order], runtime_env: Options) -> None:
    """All of them take effect, or none."""
    start({})
    instance, place = _instances[0], _missing.caller()
    coming: dict[str, _Deployed] = {}
    leaving = coming
    try:
        for order in orders:
            coming[order.name] = _prepare(order, runtime_env, instance)
        manifests = [_manifest(each) for each in coming.values()]
        server.deploy(manifests, place=os.path.relpath(place))
    except server.ServerError as error:
        for name, each in coming.items():
            instance.failures[name] = _status.of_failure(each.deployment.name, str(error))
        raise RuntimeError(f"Deploying application {', '.join(coming)} failed: {error}") from None
    else:
        leaving = {name: instance.deployed[name] for name in coming.keys() & instance.deployed}
        instance.deployed.update(coming)
        for name in coming:
            instance.failures.pop(name, None)
    finally:
        for name, each in leaving.items():
            if (
                name not in instance.deployed
                or instance.deployed[name].shipment is not each.shipment
            ):
                each.shipment.close()


def _prepare(order: Order, runtime_env: Options, instance: _Instance) -> _Deployed:
    ingress, before = order.application.deployment, instance.deployed.get(order.name)
    route = order.route if instance.has_proxy else {"route_prefix": None}
    if before and _is_same_version(before.deployment, ingress):
        live = {key: ingress.given.get(key, _options.DEFAULTS.get(key)) for key in _LIVE_OPTIONS}
        if live["autoscaling_config"]:
            del live["num_replicas"]
        override = {**live, "name": ingress.name, "place": ingress.name}
        plan = replace(before.plan, route=route, overrides=[override])
        return _Deployed(ingress, plan, before.shipment)
    shipment = Shipment(order.application, is_held_here=server.is_own())
    plan = Plan(
        name=order.name,
        import_path=ingress.name,
        app_dir=os.path.abspath(sys.path[0]),
        arguments={},
        shipment=shipment.label,
        route=route,
        root_path=instance.http.get("root_path", ""),
        runtime_env=runtime_env,
        logging_config=order.logging_config or instance.logging_config,
        request_timeout_s=_options.request_timeout_s(instance.http),
    )
    return _Deployed(ingress, plan, shipment)


def _is_same_version(old: Deployment, new: Deployment) -> bool:
    """A `version` is the user's word that the code and its arguments are the same."""

    def fixed(deployment: Deployment) -> Options:
        return {key: value for key, value in deployment.given.items() if key not in _LIVE_OPTIONS}

    return "version" in new.given and fixed(old) == fixed(new)


def _manifest(deployed: _Deployed) -> spec.AppManifest:
    plan, ingress = deployed.plan, deployed.deployment
    _runtime_env.install(plan)
    env = _runtime_env.merge(plan.runtime_env, _runtime_env.of_deployment(ingress.given))
    actor = ingress.given["ray_actor_options"]
    variables = _runtime_env.variables(plan, env)
    template = plan.template(variables, actor["num_cpus"], actor.get("num_gpus", 0.0))
    return spec.AppManifest(name=plan.name, template=template)


def delete(name: str) -> None:
    server.delete(name)
    for instance in _instances:
        instance.failures.pop(name, None)
        if deployed := instance.deployed.pop(name, None):
            deployed.shipment.close()


def shutdown() -> None:
    """A server that is not this process's own only loses its apps."""
    if server.is_own():
        server.stop()
    else:
        for app in server.status()["apps"]:
            server.delete(app["name"])
    while _instances:
        for deployed in _instances.pop().deployed.values():
            deployed.shipment.close()


def status(node_id: str) -> _status.ServeStatus:
    found = _status.of_server(server.status(), node_id)
    for instance in _instances:
        found.applications = {**instance.failures, **found.applications}
        for name in instance.deployed.keys() & found.applications:
            found.applications[name].last_deployed_time_s = instance.deployed[name].at_s
    return found


def deployed_ingress(name: str) -> Deployment | None:
    """As this process gave it, with its class."""
    found = _instances[0].deployed.get(name) if _instances else None
    return found.deployment if found else None


def order_for(target: Any, name: Any, options: Options) -> Order:
    if not isinstance(target, Application):
        raise TypeError(f"serve.run() takes the result of .bind(), not {target!r}")
    given = _ORDER({"name": name, **options})
    route = {key: given[key] for key in given.keys() & {"route_prefix"}}
    return Order(target, given.get("name") or "default", route, given.get("logging_config", {}))
