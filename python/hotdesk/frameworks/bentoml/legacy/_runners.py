"""BentoML's runners API: the API server is one deployment, and each runner is another."""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import sys
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Any

from bentoml.exceptions import RemoteException, ServiceUnavailable
from starlette.concurrency import iterate_in_threadpool
from starlette.responses import Response

from hotdesk import spec
from hotdesk.base.errors import UserError
from hotdesk.frameworks.bentoml.common import _config, _describing, _http, _metrics, _once, _private
from hotdesk.frameworks.bentoml.common._batching import BatchedMethod, Invoke
from hotdesk.frameworks.bentoml.common._proxy import calling
from hotdesk.frameworks.bentoml.common._source import Source
from hotdesk.frameworks.bentoml.legacy import _runner_workers
from hotdesk.spec.adapter import Lifecycle, Replica, Service
from hotdesk.worker import calls
from hotdesk.worker.batching import auto_batch
from hotdesk.worker.calls import serialization

_API_SERVER = "api_server"
_API_THREADS = 40  # The size of Starlette's pool, in which `def` endpoints run.


class RunnersCode:
    def __init__(self, source: Source, service: Any) -> None:
        self._source, self._service = source, service
        for runner in service.runners:
            if not _private.is_plain_runner(runner):
                raise UserError(
                    f"the runner {runner.name} is a {type(runner).__name__}, and hotdesk runs only "
                    "those made of a Runnable. Run its server apart, and call it from one"
                )
        self._runners = {
            runner.name: runner
            for runner in service.runners
            if not getattr(runner, "embedded", False)
        }
        self._entry = f"{_API_SERVER}_" if _API_SERVER in self._runners else _API_SERVER
        self._shared: Any = None  # The runnable, if `construct_once` has made it.

    def describe(self) -> spec.App:
        for owner in self._service, *self._service.runners:
            _describing.watch_models(owner)
        names = [runner.name for runner in self._service.runners]
        _config.review_for_runners(_config.read(self._source.config_path), names)
        settings = _describing.for_entry(_private.config()["api_server"], self._source)
        workers = _describing.number_in("BENTOML_API_WORKERS") or settings.get("workers")
        threaded = [
            _route_of(api)
            for api in self._service.apis.values()
            if _describing.holds_a_thread(api.func)
        ]
        entry = _describing.deployment(
            self._entry,
            self._source.template(),
            settings,
            workers=workers or max(int(_private.cores()), 1),
            lanes=_describing.lanes(threaded, _API_THREADS, {}),
        )
        entry.calls = list(self._runners)
        entry.one_per_process_because = (
            "they would all be one Service object. Set replicas_per_process for its runners alone"
        )
        runners = [
            self._describe_runner(runner, allotment)
            for runner, allotment in _runner_workers.allot(list(self._runners.values()))
        ]
        metrics = settings["metrics"]["enabled"] and not self._service.middlewares
        return spec.App(
            route_prefix=self._source.route_prefix,
            deployments=[entry, *runners],
            probes=_describing.probes("", metrics=metrics),
        )

    def _describe_runner(
        self, runner: Any, allotment: _runner_workers.Allotment
    ) -> spec.Deployment:
        methods = [each for each in runner.runner_methods if not _is_stream(each)]
        deployment = _describing.deployment(
            runner.name,
            self._source.template(env=allotment.env, cpus=allotment.cpus, gpus=allotment.gpus),
            _settings_of(runner),
            workers=allotment.workers,
            lanes=_describing.lanes(
                [f"/{each.name}" for each in methods if not each.config.batchable],
                1,
                {f"/{each.name}": each.max_batch_size for each in methods if each.config.batchable},
            ),
        )
        deployment.access_log = "off"  # The API server already logs this request id.
        return deployment

    def construct(self, replica: Replica) -> Lifecycle:
        runner = self._prepare(replica)
        if runner is None:
            return self._serve_api(replica)
        runnable = self._shared or runner.runnable_class(**runner.runnable_init_params)
        return _serve_runner(runner, runnable, self._traffic(replica, runner))

    def construct_once(self, stand_in: Replica) -> "RunnersCode":
        if runner := self._prepare(stand_in):
            self._shared = runner.runnable_class(**runner.runnable_init_params)
        return self

    def _prepare(self, replica: Replica) -> Any:
        """Sets up BentoML's context. Returns the replica's runner, or None in the API server."""
        runner = self._runners.get(replica.deployment)
        kind, name = ("runner", runner.name) if runner else (_API_SERVER, self._service.name)
        _private.set_server_context(kind, name, self._service, replica)
        for number, hook in enumerate(getattr(self._service, "deployment_hooks", ())):
            _once.run(hook, "hook", replica.app, replica.version, number)
        return runner

    @asynccontextmanager
    async def _serve_api(self, replica: Replica) -> AsyncIterator[Service]:
        for name, runner in self._runners.items():
            _private.route_runner(runner, _Handle(replica.app, name))
        async with _http.serve(
            self._service.asgi_app,
            self._service,
            self._traffic(replica, None),
            route_prefix=replica.route_prefix,
            is_public=True,
        ) as service:
            yield service

    def _traffic(self, replica: Replica, runner: Any) -> _metrics.Traffic | None:
        settings = _settings_of(runner) if runner else _private.config()["api_server"]
        if not settings.get("metrics", {}).get("enabled", True):
            return None
        if runner:
            paths = [_endpoint_of(each.name) for each in runner.runner_methods]
            return _describing.traffic("bentoml_runner", self._service, runner.name, paths, replica)
        paths = [_route_of(api) for api in self._service.apis.values()]
        return _describing.traffic("bentoml_api_server", self._service, None, paths, replica)


def _settings_of(runner: Any) -> _describing.Settings:
    shared: dict[str, Any] = _private.config()["runners"]
    own: dict[str, Any] = shared.get(runner.name, shared)
    return own


def _route_of(api: Any) -> str:
    return "/" + str(api.route).removeprefix("/")


def _endpoint_of(method: str) -> str:
    return "/" if method == "__call__" else f"/{method}"


def _is_stream(method: Any) -> bool:
    return bool(getattr(method.config, "is_stream", False))


# ---- In the API server ----


class _Handle:
    """Sends a runner's calls to its deployment. Unlike BentoML's client, it works on any thread."""

    def __init__(self, app: str, runner: str) -> None:
        self._app, self._runner = app, runner

    async def is_ready(self, timeout: int) -> bool:
        return True  # The core holds calls for a runner that is starting.

    def run_method(self, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self._calling(method, args, kwargs) as call:
            return call.result()

    async def async_run_method(self, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self._calling(method, args, kwargs) as call:
            return await call

    async def async_stream_method(self, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self._calling(method, args, kwargs, is_stream=True) as call:
            async for item in call:
                yield item

    @contextlib.contextmanager
    def _calling(
        self, method: Any, args: Any, kwargs: Any, is_stream: bool = False
    ) -> Iterator[calls.Call]:
        route = calls.Route(
            app=self._app,
            deployment=self._runner,
            method=method.name,
            path=f"/{method.name}",
            is_stream=is_stream,
        )
        try:
            with calling(route, serialization.Copied((args, kwargs))) as call:
                yield call
        except calls.Refused as refusal:
            kind = ServiceUnavailable if refusal.status == 503 else RemoteException
            raise kind(f"remote runner {self._runner}: [{refusal.status}] {refusal}") from None
        except calls.RemoteError as error:
            if isinstance(error.original, ServiceUnavailable):
                raise error.original from None
            what = f"{type(error.original).__name__}: {error.original}" if error.original else error
            raise RemoteException(
                f"An exception occurred in remote runner {self._runner}: {what}"
            ) from None


# ---- In a runner ----


@asynccontextmanager
async def _serve_runner(
    runner: Any, runnable: Any, traffic: _metrics.Traffic | None
) -> AsyncIterator[Service]:
    """Serves a runner. As under BentoML, one call or batch runs at a time, beside any streams."""
    thread = ThreadPoolExecutor(1, thread_name_prefix=runner.name)

    async def invoke(name: str, /, *args: Any, **kwargs: Any) -> Any:
        def run() -> Any:
            return _portable(getattr(runnable, name)(*args, **kwargs))

        if auto_batch.is_on():
            result = await auto_batch.call(run, owner=runnable)
        else:
            context = contextvars.copy_context()
            result = await asyncio.get_running_loop().run_in_executor(thread, context.run, run)
        return _portable(await result) if inspect.iscoroutine(result) else result

    methods: dict[str, Invoke] = {}
    for method in runner.runner_methods:
        methods[method.name] = functools.partial(invoke, method.name)
        if method.config.batchable and not _is_stream(method):
            methods[method.name] = BatchedMethod(
                methods[method.name],
                name=method.name,
                rows_max=method.max_batch_size,
                wait_max_ms=method.max_latency_ms,
                dimensions=method.config.batch_dim,
                traffic=traffic,
            )

    async def answer(route: calls.Route, copied: Any, _: Any) -> Any:
        ((args, kwargs),) = copied
        endpoint, status = _endpoint_of(route.method), 500
        began = traffic.begin(endpoint) if traffic else 0
        try:
            if route.is_stream:
                items = getattr(runnable, route.method)(*args, **kwargs)
                items = items if inspect.isasyncgen(items) else iterate_in_threadpool(items)
                result: Any = _copies_of(items)
            else:
                result = serialization.Copied(await methods[route.method](*args, **kwargs))
            status = 200
            return result
        finally:
            if traffic:
                traffic.end(endpoint, status, began)

    with thread:
        yield Service(app=Response(status_code=404), answer=answer, runs_on_after_disconnect=True)


async def _copies_of(items: Any) -> AsyncIterator[serialization.Copied]:
    async with contextlib.aclosing(items):
        async for item in items:
            yield serialization.Copied(_portable(item))


def _portable(result: Any) -> Any:
    """Drains generators, and moves tensors to the CPU so the API server does not start CUDA."""
    if type(result) is tuple:
        return tuple(map(_portable, result))
    if (torch := sys.modules.get("torch")) and isinstance(result, torch.Tensor):
        return result.detach().cpu()
    return list(result) if inspect.isgenerator(result) else result
