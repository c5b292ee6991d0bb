"""The API of Ray 1.x, where each deployment stands alone. Here each is an app of its own name."""

from typing import Any

from hotdesk.frameworks.ray_serve.api._deployment import Deployment
from hotdesk.frameworks.ray_serve.config import _missing
from hotdesk.frameworks.ray_serve.control import _deploying, _session
from hotdesk.frameworks.ray_serve.legacy import _old_handles
from hotdesk.scripts import server


def deploy(deployment: Deployment, /, *args: Any, **kwargs: Any) -> None:
    if _session.session.is_importing:
        raise _missing.refusal(
            "Deployment.deploy(), in a module that is being imported,",
            f"Run the file as a script, or serve `app = {deployment.name}.bind(...)`",
        )
    kwargs.pop("_blocking", None)
    has_cluster, _session.session.has_cluster = _session.session.has_cluster, False
    try:  # In Ray 1.x, a deployment outlived its script only with detached=True.
        bound = deployment.bind(*args, **kwargs)
        _session.run(bound, name=deployment.name, route_prefix=route_of(deployment))
    finally:
        _session.session.has_cluster = has_cluster


def delete(deployment: Deployment) -> None:
    _session.delete(deployment.name)


def route_of(deployment: Deployment) -> str | None:
    prefix: str | None = deployment.given.get("route_prefix", f"/{deployment.name}")
    return prefix


def url_of(deployment: Deployment) -> str | None:
    if (prefix := route_of(deployment)) is None:
        return None
    root = server.status().get("url") or "http://127.0.0.1:8000"
    return f"{root.replace('//0.0.0.0:', '//127.0.0.1:')}{prefix}"


def get_handle(deployment: Deployment, sync: bool = True) -> Any:
    """Returns a handle, even if the deployment does not exist yet."""
    name = deployment.name
    app = next((app["name"] for app, each in _running() if each == name), name)
    return (_old_handles.RayServeSyncHandle if sync else _old_handles.RayServeHandle)(name, app)


def list_deployments() -> dict[str, Deployment]:
    server.visit_if_any()
    return {name: _deployment_of(app, name) for app, name in _running()}


def get_deployment(name: str) -> Deployment:
    """Finds a deployment by its name, or by `{app}_{name}` as Ray 2.4 to 2.7 spelt it."""
    server.visit_if_any()
    for app, each in _running():
        if name in (each, f"{app['name']}_{each}"):
            return _deployment_of(app, each)
    raise KeyError(f"there is no deployment {name!r}. Call its deploy() first")


def _running() -> list[tuple[dict[str, Any], str]]:
    apps = server.status()["apps"]
    return [(app, deployment["name"]) for app in apps for deployment in app["deployments"]]


def _deployment_of(app: dict[str, Any], name: str) -> Deployment:
    known = _deploying.deployed_ingress(app["name"])
    if known and known.name == name:
        return known
    prefix = app["route_prefix"] if app["deployments"][0]["name"] == name else None
    return Deployment(_ForeignCode).options(name=name, route_prefix=prefix)


class _ForeignCode:
    """Placeholder for a deployment from another process, which can only be called or deleted."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise RuntimeError("only the script that has a deployment's class can deploy it again")
