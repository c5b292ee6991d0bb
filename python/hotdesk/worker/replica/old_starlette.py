"""Supports Starlette before 0.33, which wanted a scope's `path` without its `root_path`."""

import sys

from hotdesk.spec.adapter import AsgiApp, Receive, Scope, Send


def accommodate(app: AsgiApp, route_prefix: str) -> AsgiApp:
    """Wraps a finished app, if it has imported such a Starlette."""
    starlette = sys.modules.get("starlette")
    if not route_prefix or not starlette:
        return app
    if tuple(map(int, starlette.__version__.split(".")[:2])) >= (0, 33):
        return app

    async def stripping_app(scope: Scope, receive: Receive, send: Send) -> None:
        scope["path"] = scope["path"].removeprefix(route_prefix)
        await app(scope, receive, send)

    return stripping_app
