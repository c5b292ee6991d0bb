"""`ray.init`, `serve.start` and `serve.run`, as met while an app's module is imported.

hotdesk is already the server by then, so they start nothing. What they ask for is noted, where it
can still be honoured, and warned of where it cannot.
"""

from dataclasses import dataclass, field
from typing import Any, NoReturn

from hotdesk.frameworks.ray_serve import _missing, _runtime_env
from hotdesk.frameworks.ray_serve._deployment import Application
from hotdesk.frameworks.ray_serve._plan import Options
from hotdesk.worker import checks
from hotdesk.worker.errors import warn


@dataclass
class Session:
    is_initialized: bool = False
    is_importing: bool = True
    runtime_env: Options = field(default_factory=dict)
    routes: dict[Application, Options] = field(default_factory=dict)  # Like `Plan.route`.
    machine_gpus: str | None = None  # From the `Plan`.


session = Session()


class _UnusableHandle:
    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise _missing.refusal(
            "the handle from serve.run()", 'Move its use under `if __name__ == "__main__":`'
        )


def init(*args: Any, runtime_env: Any = None, **kwargs: Any) -> None:
    if runtime_env and session.is_importing:
        given = {"runtime_env": runtime_env}
        session.runtime_env = checks.apply(_runtime_env.TABLE, given, "runtime_env")
    session.is_initialized = True


def is_initialized() -> bool:
    return session.is_initialized or not session.is_importing


def shutdown(*args: Any, **kwargs: Any) -> None:
    session.is_initialized = False


def start(proxy_location: Any = None, http_options: Any = None, **options: Any) -> None:
    http, grpc = _as_dict(http_options), _as_dict(options.get("grpc_options"))
    if any(key.startswith("ssl_") or key == "middlewares" for key in http if http[key]):
        raise _missing.refusal(
            "TLS or middleware in serve.start()",
            "End TLS in a proxy in front, and add middleware to the FastAPI app",
        )
    if grpc.get("grpc_servicer_functions"):
        raise _missing.refusal("gRPC", "Remove grpc_options, and call the app by HTTP")
    session.is_initialized = True
    if proxy_location or any(value for key, value in options.items() if key != "detached") or http:
        warn(
            f"{_missing.caller()}: ignoring the options of serve.start(). Give --host and --port, "
            "or put them in a config file"
        )


def run(target: Any, blocking: bool = False, name: str = "default", **options: Any) -> Any:
    if not session.is_importing:
        raise _missing.refusal("serve.run() in a replica", "List the app in a config file")
    if not isinstance(target, Application):
        raise TypeError(f"serve.run() takes the result of .bind(), not {target!r}")
    session.is_initialized = True
    session.routes[target] = {key: options[key] for key in options.keys() & {"route_prefix"}}
    warn(
        f"{_missing.caller()}: serve.run() starts nothing here, and only its route_prefix counts. "
        "hotdesk serves the app that it was given, once the import has ended"
    )
    return _UnusableHandle()


def stop_apps(*args: Any, **kwargs: Any) -> None:
    """`serve.shutdown` and `serve.delete`. Modules call them first, to be rid of an earlier run."""
    if not session.is_importing:
        raise _missing.refusal("stopping an app from a replica", "Send hotdesk SIGTERM")


def _as_dict(options: Any) -> Options:
    return vars(options) if isinstance(options, checks.Settings) else dict(options or {})
