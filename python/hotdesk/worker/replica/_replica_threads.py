"""Runs several replicas as threads of this process. `consumers` says which thread works for which.

Constructors run one after another, and no member serves until the last has returned: loading a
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

Order = dict[str, Any]
Construct = Callable[[Replica], Lifecycle]
Live = Callable[[Lifecycle, Order], None]

_DRAIN_POLL_S = 0.01


class ReplicaThreads:
    def __init__(self, order: Order, construct: Construct, live: Live) -> None:
        """`order` is the first member's. `live` runs a member's loop until it has drained."""
        self._construct, self._live = construct, live
        self._orders = [order]
        for _ in range(order["consumers"] - 1):
            joining, wire_fd = _control.receive()
            self._orders.append({**order, "replica": joining["replica"], "wire_fd": wire_fd})
        self._together = threading.Barrier(len(self._orders))
        self._drained: set[int] = set()
        self._threads: list[threading.Thread] = []
        # What the import set for the main thread was meant for every replica.
        self._context = contextvars.copy_context()
        torch = sys.modules.get("torch._C")
        self._has_no_grad = bool(torch and not torch.is_grad_enabled())

    def run(self) -> None:
        """The main thread is the first member's."""
        consumers.follow_threads()
        self._run_member(0)
        for thread in self._threads:
            thread.join()

    def _run_member(self, index: int) -> None:
        order = self._orders[index]
        lifecycle = self._construct(Replica(**order["replica"], shares_process=True))
        self._live(self._in_step(lifecycle, index), order)

    def _run_thread(self, index: int) -> None:
        _control.set_socket_fd(self._orders[index]["wire_fd"])
        try:
            consumers.work_for(index)
            _thread_pools.follow()
            if self._has_no_grad:
                sys.modules["torch"].set_grad_enabled(False)
            asyncio.set_event_loop(event_loop.get())
            self._run_member(index)
        except BaseException as error:
            _control.fail(error)

    def _start_thread(self, index: int) -> None:
        arguments = self._run_thread, index
        name = f"replica-{self._orders[index]['replica']['number']}"
        self._threads.append(threading.Thread(None, self._context.copy().run, name, arguments))
        self._threads[-1].start()

    @asynccontextmanager
    async def _in_step(self, lifecycle: Lifecycle, index: int) -> AsyncIterator[Service]:
        async with lifecycle as service:
            if index + 1 < len(self._orders):
                self._start_thread(index + 1)
            self._together.wait()
            _cuda_streams.allow(index)
            _cuda_streams.follow(index)
            yield replace(service, app=_on_its_stream(service.app, index))
            self._drained.add(index)
            while len(self._drained) < len(self._orders):  # The core must see this loop turn.
                await asyncio.sleep(_DRAIN_POLL_S)


def _on_its_stream(app: AsgiApp, index: int) -> AsgiApp:
    def call(scope: Scope, receive: Receive, send: Send) -> Any:
        _cuda_streams.follow(index)
        return app(scope, receive, send)

    return call
