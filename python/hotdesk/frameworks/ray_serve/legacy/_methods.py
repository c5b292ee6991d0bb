"""Gives deployments and apps the methods of older releases. Their code is imported on use."""

import importlib
from typing import Any

from hotdesk.frameworks.ray_serve.api._deployment import Application, Deployment


def install() -> None:
    for name in "deploy", "delete", "get_handle":
        setattr(Deployment, name, _from_old_api(name))
    Deployment.url = property(_from_old_api("url_of"))  # type: ignore[attr-defined]
    Application.__getattr__ = _graph_method  # type: ignore[attr-defined]


def _from_old_api(name: str) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        return getattr(importlib.import_module(f"{__package__}._old_api"), name)(*args, **kwargs)

    return call


get_deployment, list_deployments = map(_from_old_api, ("get_deployment", "list_deployments"))


def _graph_method(app: Application, name: str) -> Any:
    """Returns `app.method`, whose `.bind(...)` stands for a call in an older graph."""
    is_special = name.startswith("_") or name == "deployment"  # Unpickling asks for these.
    if name != "__call__" and (is_special or not hasattr(app.deployment.func_or_class, name)):
        raise AttributeError(
            f"an app has no {name!r}. To call one, use the handle from serve.run()"
        )
    from hotdesk.frameworks.ray_serve.legacy import _dag

    return _dag.Method(app, name)
