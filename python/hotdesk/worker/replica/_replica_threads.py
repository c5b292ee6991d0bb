"""Runs several replicas as threads of this process. `consumers` says which thread works for which.

Constructors run one after another, and no consumer serves until the last has returned: loading a
model changes globals for a while, such as the default dtype and the random seed. Likewise none
shuts down until all have drained, since it might take down something that they share.
"""

import asyncio
import contextvars
import sys
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

from hotdesk.spec.adapter import AsgiApp, Lifecycle, Receive, Replica, Scope, Send, Service
from hotdesk.worker import _control, _cuda_streams, _thread_pools, consumers, event_loop

Message = dict[str, Any]
Construct = Callable[[Replica], Lifecycle]
Serve = Callable[[Lifecycle, Message], None]

_DRAIN_POLL_S = 0.01


class ReplicaThreads:
    def __init__(self, message: Message, construct: Construct, serve: Serve) -> None:
        """`message` is the core's "serve". `serve` runs a consumer's loop until it has drained."""
        self._construct, self._serve = construct, serve
        self._messages = [message]
        for _ in range(message["consumers"] - 1):
            join, socket_fd = _control.receive()
            self._messages.append({**message, "replica": join["replica"], "socket_fd": socket_fd})
        self._constructed = threading.Barrier(len(self._messages))
        self._drained: set[int] = set()
        self._threads: list[threading.Thread] = []
        # What the import set for the main thread was meant for every replica.
        self._context = contextvars.copy_context()
        torch = sys.modules.get("torch._C")
        self._has_no_grad = bool(torch and not torch.is_grad_enabled())

    def run(self) -> None:
        """Runs the first consumer on the main thread. Each one starts the next."""
        consumers.propagate_to_threads()
        self._run_consumer(0)
        for thread in self._threads:
            thread.join()

    def _run_consumer(self, index: int) -> None:
        message = self._messages[index]
        lifecycle = self._construct(Replica(**message["replica"], shares_process=True))
        self._serve(self._synchronised(lifecycle, index), message)

    def _run_thread(self, index: int) -> None:
        _control.set_socket_fd(self._messages[index]["socket_fd"])
        try:
            consumers.set_index(index)
            _thread_pools.resize_for_thread()
            if self._has_no_grad:
                sys.modules["torch"].set_grad_enabled(False)
            asyncio.set_event_loop(event_loop.get())
            self._run_consumer(index)
        except BaseException as error:
            _control.fail(error)

    def _start_thread(self, index: int) -> None:
        arguments = self._run_thread, index
        name = f"replica-{self._messages[index]['replica']['number']}"
        self._threads.append(threading.Thread(None, self._context.copy().run, name, arguments))
        self._threads[-1].start()

    @asynccontextmanager
    async def _synchronised(self, lifecycle: Lifecycle, index: int) -> AsyncIterator[Service]:
        async with lifecycle as service:
            if index + 1 < len(self._messages):
                self._start_thread(index + 1)
            self._constructed.wait()
            _cuda_streams.enable(index)
            _cuda_streams.use(index)
            yield replace(service, app=_on_its_stream(service.app, index))
            self._drained.add(index)
            while len(self._drained) < len(self._messages):  # The core must see this loop turn.
                await asyncio.sleep(_DRAIN_POLL_S)


def _on_its_stream(app: AsgiApp, index: int) -> AsgiApp:
    def call(scope: Scope, receive: Receive, send: Send) -> Any:
        _cuda_streams.use(index)
        return app(scope, receive, send)

    return call
