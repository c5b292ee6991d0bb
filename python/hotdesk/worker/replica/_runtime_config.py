"""A replica's side of src/core/runtime_config.h."""

import asyncio
from collections.abc import Awaitable, Callable

from hotdesk.worker import _control
from hotdesk.worker.replica._seat import Seat

Configure = Callable[[str | None], Awaitable[None]]

_tasks: set[asyncio.Task[None]] = set()


def start(configure: Configure | None, runtime_config: str | None, seat: Seat) -> None:
    task = asyncio.create_task(_run(configure, runtime_config, seat))
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)


async def _run(configure: Configure | None, runtime_config: str | None, seat: Seat) -> None:
    async with seat.awake:  # It may use the GPU, so it must not be parked halfway.
        try:
            if configure:
                await configure(runtime_config)
        except BaseException as error:
            _control.send("configured", error=_control.describe_error(error))
        else:
            _control.send("configured")
