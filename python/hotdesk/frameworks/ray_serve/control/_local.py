"""`_local_testing_mode`: runs an app in the test's own process, with its mocks and debugger."""

import asyncio
import contextlib
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, ClassVar, TypeVar

from hotdesk.frameworks.ray_serve.api import _context, _graph
from hotdesk.frameworks.ray_serve.api._deployment import Application, Deployment
from hotdesk.frameworks.ray_serve.api._handles import DeploymentHandle
from hotdesk.frameworks.ray_serve.config import _options
from hotdesk.frameworks.ray_serve.replica import _answers, _ingress, _replica
from hotdesk.worker import calls
from hotdesk.worker.replica.lifespan import lifespan

Result = TypeVar("Result")


class _Replica:
    """An in-process replica, with an event loop on a thread of its own."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._stack = contextlib.AsyncExitStack()
        threading.Thread(target=self._run_loop, name="hotdesk-local", daemon=True).start()

    def _run_loop(self) -> None:
        with contextlib.closing(self._loop):
            self._loop.run_forever()

    def submit(self, work: Coroutine[Any, Any, Result]) -> Future[Result]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    async def construct(self, deployment: Deployment) -> None:
        servable = await _replica.construct(deployment)
        if _ingress.app_of(deployment.func_or_class) is not None:
            await self._stack.enter_async_context(lifespan(_ingress.unbound(servable)))
        await _replica.reconfigure(servable, deployment.user_config, _context.ReplicaRank(0, 0, 0))
        slots = _options.DEFAULTS["max_ongoing_requests"]
        self.answer = _answers.Answerer(servable, slots).answer

    def stop(self) -> None:
        self.submit(self._stack.aclose()).exception()
        self._loop.call_soon_threadsafe(self._loop.stop)


class _Call(calls.Call):
    """A call that pickles nothing, so a mock can be an argument or a result."""

    def __init__(self, route: calls.Route, replica: _Replica) -> None:
        super().__init__(route)
        self._replica = replica
        self._running: Future[None] | None = None

    def send(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self.is_done:
            self._running = self._replica.submit(self._run(args, kwargs))

    def cancel(self) -> None:
        super().cancel()
        if self._running:
            self._running.cancel()

    async def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        try:
            result = await self._replica.answer(self.route, args, kwargs)
            if self.route.is_stream:
                async for item in result:
                    self.deliver([item], has_ended=False)
                    await asyncio.sleep(0)  # Lets a generator that never waits be cancelled.
            self.deliver([] if self.route.is_stream else [result], has_ended=True)
        except BaseException as error:  # pytest.fail() and pytest.skip() raise no Exception.
            self.fail(error)


class _Handle(DeploymentHandle[Any]):
    _replicas: ClassVar[dict[str, _Replica]]  # Set on a subclass for each app.

    def _new_call(self) -> calls.Call:
        return _Call(self._route, self._replicas[self.deployment_name])


_apps: dict[str, dict[str, _Replica]] = {}


def run(application: Application, name: str) -> DeploymentHandle[Any]:
    for replica in _apps.pop(name, {}).values():
        replica.stop()
    replicas = _apps[name] = {}
    kind = type("DeploymentHandle", (_Handle,), {"_replicas": replicas})
    nodes = _graph.flatten(application)
    for deployment_name, node in reversed(nodes.items()):
        replica = replicas[deployment_name] = _Replica()
        deployment = node.with_handles(lambda callee: kind(callee, name))
        replica.submit(replica.construct(deployment)).result()
    handle: DeploymentHandle[Any] = kind(next(iter(nodes)), name)
    return handle
