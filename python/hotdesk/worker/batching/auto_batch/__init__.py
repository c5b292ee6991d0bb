"""`--auto-batch`: merges the model calls of handlers that were written for one request at a time.

    _scheduler  lets several requests into a handler, and one thread at a time into its code
    _state      notices a handler that cannot be interrupted at a model call
    _seeds      saves the random generators that a request has seeded
    _models     intercepts transformers' models, and runs their batches
    _merging    which calls may be merged, and how they are padded and split
    _routes     the `def` routes of Starlette and FastAPI

An adapter marks the lane of its synchronous code `takes_turns`, and runs that code through `call`.
"""

from collections.abc import Callable
from typing import TypeVar

_T = TypeVar("_T")

_is_on = False


def switch_on() -> None:
    """Enables auto-batching for the whole process. Call it before any constructor."""
    global _is_on
    from hotdesk.worker.batching.auto_batch import _models, _routes, _seeds

    _is_on = True
    _models.watch()
    _routes.watch()
    _seeds.watch()


def is_on() -> bool:
    return _is_on


async def call(function: Callable[[], _T], *, owner: object) -> _T:
    """Runs `function` on a thread, in the caller's context, while no other such call runs.

    It may be interrupted at a model call, unless it has changed the state of `owner`, which is the
    user's object or function. Its replica claims from this lane only when it could start another.
    """
    from hotdesk.worker.batching.auto_batch import _scheduler

    return await _scheduler.perform(_scheduler.Turn(function, owner))
