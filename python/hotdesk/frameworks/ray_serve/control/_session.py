"""`ray.init`, `serve.start`, `serve.run` and the rest of what steers a cluster.

In a script they do as they say, through `_deploying`. While a server imports an app's module they
start nothing: what they ask for is noted where it can still be honoured, and warned of where not.
"""

import asyncio
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, NoReturn

from hotdesk import scripts
from hotdesk.base.errors import warn
from hotdesk.config import checks, tls
from hotdesk.frameworks.ray_serve.api import _context, _graph, _handles
from hotdesk.frameworks.ray_serve.api._deployment import Application
from hotdesk.frameworks.ray_serve.config import _missing, _options, _runtime_env
from hotdesk.frameworks.ray_serve.config._plan import Options

_IS_IN_SERVER = scripts.invocation() is None


@dataclass
class Session:
    is_initialized: bool = False
    is_in_server: bool = _IS_IN_SERVER  # Or else in a script.
    is_importing: bool = _IS_IN_SERVER  # The server is importing an app's module.
    has_cluster: bool = False  # The script was written for one that outlives it.
    runtime_env: Options = field(default_factory=dict)
    routes: dict[Application, Options] = field(default_factory=dict)  # Like `Plan.route`.
    machine_gpus: str | None = field(default_factory=lambda: os.getenv("CUDA_VISIBLE_DEVICES"))


session = Session()


@dataclass(frozen=True)
class RunTarget:
    target: Application
    name: str = "default"
    route_prefix: str | None = "/"
    logging_config: Any = None
    external_scaler_enabled: bool = False


class RayContext:
    """What `ray.init` returns. There is no cluster, so it has no addresses."""

    dashboard_url = None

    def __init__(self) -> None:
        self.address_info: Options = {"address": "local", "node_ip_address": "127.0.0.1"}

    def __getitem__(self, key: str) -> Any:
        return self.address_info.get(key)

    def __enter__(self) -> "RayContext":
        return self

    def __exit__(self, *_: object) -> None:
        shutdown()

    def disconnect(self) -> None:
        shutdown()


class _UnusableHandle:
    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise _missing.refusal(
            "the handle from serve.run(), in a module that is being imported,",
            'Run the file as a script, or move this under `if __name__ == "__main__":`',
        )


def node_id() -> str:
    return os.uname().nodename.encode().hex()[:56].rjust(56, "0")


def init(address: str | None = None, *args: Any, runtime_env: Any = None, **_: Any) -> RayContext:
    if runtime_env and (session.is_importing or not session.is_in_server):
        given = {"runtime_env": runtime_env}
        session.runtime_env = checks.apply(_runtime_env.TABLE, given, "runtime_env")
    session.has_cluster = (address or os.environ.get("RAY_ADDRESS") or "local") != "local"
    if address and session.has_cluster and address != "auto" and not session.is_in_server:
        warn(f"{_missing.caller()}: not connecting to {address}. The apps run on this machine")
    session.is_initialized = True
    return RayContext()


def is_initialized() -> bool:
    return session.is_initialized or (session.is_in_server and not session.is_importing)


def shutdown(*args: Any, **kwargs: Any) -> None:
    """As in Ray, this ends only a cluster that the script itself had started."""
    if not session.is_in_server:
        from hotdesk.frameworks.ray_serve.control import _deploying
        from hotdesk.scripts import server

        if server.is_own() and not server.is_detached():
            _deploying.shutdown()
        session.runtime_env = {}
    session.is_initialized = False


def start(proxy_location: Any = None, http_options: Any = None, **options: Any) -> None:
    if isinstance(proxy_location, bool):  # The first parameter was once `detached`.
        proxy_location, options["detached"] = None, proxy_location
    http, grpc = _as_dict(http_options), _as_dict(options.get("grpc_options"))
    http.update(
        {key: options[f"http_{key}"] for key in ("host", "port") if f"http_{key}" in options}
    )
    if any(tls.is_asked_by(*setting) for setting in (*http.items(), *options.items())):
        raise _missing.refusal("TLS in serve.start()", tls.REMEDY)
    if http.get("middlewares"):
        raise _missing.refusal("middleware in serve.start()", "Add it to the FastAPI app")
    if grpc.get("grpc_servicer_functions"):
        raise _missing.refusal("gRPC ingress", _missing.INSTEAD_OF_GRPC)
    session.is_initialized = True
    if not session.is_in_server:
        _start_for_script(proxy_location, http, options)
    elif proxy_location or http or any(options[key] for key in options.keys() - {"detached"}):
        warn(
            f"{_missing.caller()}: ignoring the options of serve.start(). Give --host and --port, "
            "or put them in a config file"
        )


def _start_for_script(proxy_location: Any, http: Options, options: Options) -> None:
    from hotdesk.frameworks.ray_serve.control import _deploying
    from hotdesk.scripts import server

    location = proxy_location or http.get("location")
    has_proxy = (
        getattr(location, "value", location) not in _options.NO_PROXY
        and http.get("host", "") is not None
    )
    _deploying.start(
        _options.HTTP({key: http[key] for key in http.keys() & _options.HTTP.keys}),
        has_proxy=has_proxy,
        logging_config=_options.LOGGING(_as_dict(options.get("logging_config"))),
    )
    if options.get("detached"):
        server.detach()


def run(
    target: Any, blocking: bool = False, name: str = "default", *args: Any, **options: Any
) -> Any:
    options.update(zip(("route_prefix", "logging_config"), args, strict=False))
    if options.get("_local_testing_mode"):
        from hotdesk.frameworks.ray_serve.control import _deploying, _local

        return _local.run(_deploying.order_for(target, name, {}).application, name)
    if address := {key: options[key] for key in ("host", "port") if options.get(key)}:
        start(http_options=address)
    given = {key: options[key] for key in options.keys() & {"route_prefix", "logging_config"}}
    return _run([(target, name, given)], blocking=blocking)[0]


def run_many(targets: Sequence[RunTarget], blocking: bool = False, **_: Any) -> list[Any]:
    names = [each.name for each in targets]
    if not names or len(set(names)) < len(names):
        raise ValueError(f"serve.run_many() takes one or more apps of different names, not {names}")
    keys = "route_prefix", "logging_config"
    wanted = [
        (each.target, each.name, {key: getattr(each, key) for key in keys}) for each in targets
    ]
    return _run(wanted, blocking=blocking)


def _run(wanted: list[tuple[Any, str, Options]], *, blocking: bool) -> list[Any]:
    from hotdesk.frameworks.ray_serve.control import _deploying
    from hotdesk.scripts import server

    orders = [_deploying.order_for(*each) for each in wanted]
    session.is_initialized = True
    if session.is_importing:
        session.routes.update({order.application: order.route for order in orders})
        warn(
            f"{_missing.caller()}: serve.run() starts nothing here, and only its route_prefix "
            "counts. hotdesk serves the app that it was given, once the import has ended"
        )
        return [_UnusableHandle() for _ in orders]
    _changer().deploy(orders, session.runtime_env)
    if session.has_cluster:
        server.detach()
    if blocking and server.is_own():
        server.wait()
    ingresses = (next(iter(_graph.flatten(order.application))) for order in orders)
    return list(map(_handles.DeploymentHandle, ingresses, (order.name for order in orders)))


def _changer() -> ModuleType:
    """`_deploying`, which is slow to import, for code that may change the server."""
    from hotdesk.frameworks.ray_serve.control import _deploying

    context = _context.current()
    if session.is_in_server and (context is None or context.servable_object is None):
        raise _missing.refusal(
            "deploying or deleting an app in a constructor", "Do it in a request, or in a script"
        )
    return _deploying


def delete(name: str, _blocking: bool = True) -> None:
    """Modules call this and `stop` first, to be rid of an earlier run."""
    if not session.is_importing:
        _changer().delete(name)


def stop() -> None:
    if not session.is_in_server:
        _changer().shutdown()
    elif not session.is_importing:
        raise _missing.refusal("serve.shutdown() in a replica", "Run `hotdesk stop`")


async def stop_async() -> None:
    await asyncio.to_thread(stop)


def status() -> Any:
    from hotdesk.frameworks.ray_serve.control import _deploying

    if session.has_cluster:
        _visit()
    return _deploying.status(node_id())


def get_app_handle(name: str) -> Any:
    _visit()
    return _handles.get_app_handle(name)


def get_deployment_handle(*args: Any, **kwargs: Any) -> Any:
    _visit()
    return _handles.get_deployment_handle(*args, **kwargs)


def _visit() -> None:
    if not session.is_in_server:
        from hotdesk.scripts import server

        server.visit_if_any()


def _as_dict(options: Any) -> Options:
    return dict(vars(options) if isinstance(options, checks.OptionsModel) else options or {})
