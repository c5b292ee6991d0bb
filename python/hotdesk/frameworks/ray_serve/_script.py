"""Sets up a script that uses Ray Serve, and gives a hint if it deploys nothing."""

import os
import sys

from hotdesk.frameworks.ray_serve.api._deployment import Application
from hotdesk.frameworks.ray_serve.replica import _logs


def prepare() -> None:
    sys.path.insert(0, os.path.join(os.path.dirname(__file__), "shim"))
    _logs.start()


def explain_idleness(name: str) -> str | None:
    """Returns a hint for a script that deployed nothing, and may only define an app."""
    found = vars(sys.modules["__main__"])
    bound = [key for key, value in found.items() if type(value) is Application]
    asgi = [key for key, value in found.items() if hasattr(type(value), "add_middleware")]
    if not bound and not asgi:
        return None
    folder, module = os.path.split(name.removesuffix(".py"))
    target = f"{module}:{(bound or asgi)[-1]}" + (f" --app-dir {folder}" if folder else "")
    return f"{name} has ended without calling serve.run(). To serve its app: hotdesk run {target}"
