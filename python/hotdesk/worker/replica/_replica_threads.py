"""Runs several replicas as threads of this process. `consumers` says which thread works for which.

Constructors run one after another, and no consumer serves until the last has returned: loading a
model changes globals for a while, such as the default dtype and the random seed. Likewise none
shuts down until all have drained, since it might take down something that they share.
"""

import asyncio
import contextvars
import functools
import sys
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

from hotdesk.spec.adapter import Lifecycle, Replica, Service
from hotdesk.worker import _control, _thread_pools, consumers, event_loop

Wrap = Callable[[Lifecycle], Lifecycle]

_DRAIN_POLL_S = 0.01


def run(serve_message: dict[str, Any], run_consumer: Callable[[Replica, Wrap], None]) -> None:
    """Runs the first consumer on the main thread. Each starts the next once it is constructed."""
    count = serve_message["consumers"]
    joins = [(serve_message, _control.thread.socket_fd)]
    joins += [_control.receive() for _ in range(count - 1)]
    replicas = [Replica(**message["replica"], shares_process=True) for message, _ in joins]
    constructed, drained = threading.Barrier(count), set[int]()
    threads: list[threading.Thread] = []
    # Copy the context variables and torch grad mode that the import set to each replica's thread.
    context, torch = contextvars.copy_context(), sys.modules.get("torch._C")
    has_no_grad = torch and not torch.is_grad_enabled()

    @asynccontextmanager
    async def synchronised(index: int, lifecycle: Lifecycle) -> AsyncIterator[Service]:
        async with lifecycle as service:
            if index + 1 < count:
                name, arguments = f"replica-{replicas[index + 1].number}", (run_thread, index + 1)
                threads.append(threading.Thread(None, context.copy().run, name, arguments))
                threads[-1].start()
            constructed.wait()
            consumers.enable_stream(index)
            # Bind each request to the stream again, since CUDA may start only after this point.
            yield replace(service, app=consumers.bind(service.app))
            drained.add(index)
            while len(drained) < count:  # Polls, since the core takes a blocked loop for a hang.
                await asyncio.sleep(_DRAIN_POLL_S)

    def run_thread(index: int) -> None:
        _control.thread.socket_fd = joins[index][1]
        try:
            consumers.set_index(index)
            _thread_pools.resize_for_thread()
            if has_no_grad:
                sys.modules["torch"].set_grad_enabled(False)
            asyncio.set_event_loop(event_loop.get())
            run_consumer(replicas[index], functools.partial(synchronised, index))
        except BaseException as error:
            _control.fail(error)

    consumers.propagate_to_threads()
    run_consumer(replicas[0], functools.partial(synchronised, 0))
    for thread in threads:
        thread.join()
