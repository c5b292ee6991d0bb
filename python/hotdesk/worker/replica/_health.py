"""A replica's side of src/core/health.h."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from hotdesk.spec.adapter import Lifecycle, Service
from hotdesk.worker import _control
from hotdesk.worker.replica._seat import Seat


@asynccontextmanager
async def checked_first(lifecycle: Lifecycle) -> AsyncIterator[Service]:
    """A replica that fails its first check has failed to start."""
    async with lifecycle as service:
        if service.check_health:
            await service.check_health()
        yield service


class Checks:
    """The core times each check, since one that blocks would stop a timer here too."""

    def __init__(
        self, check: Callable[[], Awaitable[None]] | None, period_s: float, seat: Seat
    ) -> None:
        self._is_stopped = False
        self._task = asyncio.create_task(self._repeat(check, period_s, seat)) if check else None
        if check:
            _control.send("has_checks")

    def stop(self) -> None:
        self._is_stopped = True
        if self._task:
            self._task.cancel()

    async def _repeat(
        self, check: Callable[[], Awaitable[None]], period_s: float, seat: Seat
    ) -> None:
        while not self._is_stopped:
            await asyncio.sleep(period_s)
            async with seat.awake:
                _control.send("checking")
                try:
                    await check()
                except BaseException as error:  # The check's own CancelledError is a failure too.
                    _control.send("checked", error=_control.describe_error(error))
                else:
                    _control.send("checked")
