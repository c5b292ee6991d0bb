"""Finishes a replica's work before it exits or is parked. src/core/drain.h is the other side.

There is no deadline here. The core says when to cut the wait short. It is told what the wait is
for, so that it can log that even if it has to kill the process.
"""

import asyncio
import collections
import itertools
from collections.abc import Callable, Iterator

from hotdesk.base import errors, texts
from hotdesk.worker import _control, _native
from hotdesk.worker.replica import _background, _serving
from hotdesk.worker.replica._stacks import Outlook, Stack

_POLL_MIN_S, _POLL_MAX_S = 0.002, 0.1
_CANCELLED_S = 0.5  # Time for the `finally` blocks of cancelled tasks.
_NAMED_MAX = 5


class Drain:
    def __init__(self, consumer: _native.Consumer) -> None:
        self._consumer = consumer
        self._background = _background.Background()
        self.is_cut = False  # Set when the core cuts the wait short.
        self._reported = ""

    async def before_park(self) -> None:
        background = self._background
        await self._finish(
            lambda: itertools.chain(
                background.accepted_work(), background.other_work(is_parking=True)
            )
        )

    async def before_shutdown(self) -> None:
        self._background.reset()
        await self._finish(self._background.accepted_work)
        if not self.is_cut and (left := _summarise(self._background.idle_work())):
            errors.note(f"the replica does not wait for {left}, which only waits or loops")
        if tasks := _request_tasks():
            for request in tasks.values():
                _serving.cancel(request)
            await asyncio.wait(tasks, timeout=_CANCELLED_S)
        self._report("its shutdown code")

    async def after_shutdown(self) -> None:
        """Cancels tasks and then joins threads, in the same order as Python does."""
        if tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            self._report("tasks that were cancelled")
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks, timeout=_CANCELLED_S if self.is_cut else _background.GRACE_S)

        def unfinished() -> Iterator[str]:
            for stack in (Stack.of_task(task) for task in tasks if not task.done()):
                if stack.is_users and stack.outlook() is Outlook.FINITE:
                    yield f"a task{stack.describe()}"
            yield from self._background.accepted_work()
            yield from self._background.other_work()

        if not self.is_cut:
            await self._wait_for(unfinished)
        self._report("its exit handlers")
        await asyncio.get_running_loop().shutdown_asyncgens()

    def _report(self, work: str) -> None:
        if work != self._reported:
            self._reported = work
            _control.send("finishing", work=texts.escaped(work))

    async def _finish(self, find: Callable[[], Iterator[str]]) -> None:
        await self._wait_for(find)
        if not self.is_cut and self._background.adopt_queue_jobs():
            await self._wait_for(find)

    async def _wait_for(self, find: Callable[[], Iterator[str]]) -> None:
        """Polls until it finds nothing twice in a row: one poll may fall between two threads."""
        pause_s, was_quiet = _POLL_MIN_S, False
        while not self.is_cut:
            count = self._consumer.running
            work = f"{count} request{'s' * (count > 1)}" if count else _summarise(find())
            if was_quiet and not work:
                return
            was_quiet = not work
            if work:
                self._report(work)
            await asyncio.sleep(_POLL_MIN_S if was_quiet else pause_s)
            pause_s = min(pause_s * 1.2, _POLL_MAX_S)
        requests = (
            f"request {request.request_id}{Stack.of_task(task).describe()}"
            for task, request in _request_tasks().items()
        )
        if work := _summarise(itertools.chain(requests, find())):
            errors.warn(f"out of time, so the replica leaves without finishing {work}")


def _request_tasks() -> "dict[asyncio.Task[None], _native.Request]":
    found = ((task, _background.request_of(task)) for task in asyncio.all_tasks())
    return {task: request for task, request in found if request and request.task is task}


def _summarise(work: Iterator[str]) -> str:
    counts = sorted(collections.Counter(work).items())
    named = [name if count == 1 else f"{name} ({count} times)" for name, count in counts]
    rest = sum(count for _, count in counts[_NAMED_MAX:])
    return ", ".join(named[:_NAMED_MAX]) + (f" and {rest} more" if rest else "")
