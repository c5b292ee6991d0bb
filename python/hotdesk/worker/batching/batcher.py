"""Gathers concurrent calls into batches. src/policy/queue/batch.h decides when, and which calls.

A batcher also controls when its consumer claims requests. Before a partial batch starts, the
consumer claims what waits in the ring, even if another consumer is idle. While no further batch
could start, the batcher pauses the lane, so that other consumers get the requests.
"""

import asyncio
import contextvars
import itertools
import time
import traceback
from collections.abc import Awaitable, Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from hotdesk.base import errors, texts
from hotdesk.worker import _control, _gpu, _gpu_errors, _native, _thread_counts, requests

_HOST_OUT_OF_MEMORY = "can't allocate memory", "Out of memory allocating"  # torch's, and JAX's.
_I = TypeVar("_I")
_O = TypeVar("_O")

_COUNT_MAX = 2**31  # Rows, lengths and concurrency are clamped to this.
_GATHERING_MAX_S = 1.0  # A stream of other requests must not delay a batch for ever.
_PAUSE_MAX_S = 5.0  # Limits a lane's pause, since it may also have requests that need no batch.
_REPORT_PERIOD_S = 0.25
_TEXT_CHARACTERS_MAX = 250  # Within what src/telemetry/batches.h accepts.


class WrongLength(errors.UserError):
    """A batch did not give one result for each item."""


@dataclass(slots=True)
class _Call(Generic[_I, _O]):
    item: _I
    rows: int
    group: Hashable
    is_alone: bool
    context: contextvars.Context
    request: _native.Request | None
    result: asyncio.Future[_O]


_Failure = tuple[int, bool]  # A run that raised: its calls, and whether it ran out of memory.


class Batcher(Generic[_I, _O]):
    """Batches calls of `run`. It may be made on any thread, and runs on its callers' event loop.

    `run` gets items in their order of arrival, in the context of the first, and returns a result
    for each. A `wait_s` of None waits for more only as long as that measurably pays. A batch that
    raises fails whole. With `isolates_failures` it is run again in halves, until only the bad calls
    fail. Never set that for the user's code, which may have side effects or change its inputs.
    `fits` may refuse a batch whose rows would fit, which then loses its newest items.
    `count_incoming` counts the callers that are running on a thread and will submit soon. A partial
    batch waits for them, so `reconsider` must be called when there are fewer.
    """

    def __init__(
        self,
        run: Callable[[list[_I]], Awaitable[Sequence[_O]]],
        *,
        name: str,
        rows_max: int,
        wait_s: float | None = None,
        concurrency: int = 1,
        isolates_failures: bool = False,
        fits: Callable[[list[_I]], bool] | None = None,
        count_incoming: Callable[[], int] = int,
    ) -> None:
        self._run = run
        self._name = name
        self._concurrency = min(concurrency, _COUNT_MAX)
        self._isolates_failures = isolates_failures
        self._fits = fits
        self._count_incoming = count_incoming
        self._policy = _native.BatchPolicy()
        self._reporter = _Reporter(name)
        self._ids = itertools.count()
        self._waiting: dict[int, _Call[_I, _O]] = {}
        self._groups: dict[Hashable, int] = {}  # A number for each waiting call's group.
        self._running: set[asyncio.Task[None]] = set()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._consumer: _native.Consumer | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._will_decide = False
        self._gathering_since: float | None = None
        self._pause: tuple[_native.Request, asyncio.TimerHandle] | None = None
        self.set_limits(rows_max=rows_max, wait_s=wait_s)

    @property
    def is_in_replica(self) -> bool:
        """Whether its last caller was on the event loop of a replica that has begun to serve."""
        return self._consumer is not None

    def set_limits(self, *, rows_max: int, wait_s: float | None) -> None:
        """Changes the limits, for waiting calls too. Safe on any thread."""
        self._reporter.rows_max = rows_max = min(rows_max, _COUNT_MAX)
        self._policy.limit(rows_max, self._concurrency, -1 if wait_s is None else wait_s)
        if self._loop and self._waiting:
            self._loop.call_soon_threadsafe(self.reconsider)

    async def submit(
        self,
        item: _I,
        *,
        rows: int = 1,
        group: Hashable = None,
        length: int = 0,
        is_alone: bool = False,
    ) -> _O:
        """Returns the item's result. A batch has items of one `group`, best of similar `length`.

        An item with more than `rows_max` rows runs alone. So does one that `is_alone`, and its lane
        is paused meanwhile, since a new request would only wait. If the caller is cancelled
        while its batch runs, its request keeps its slot until the batch ends.
        """
        loop = self._loop = asyncio.get_running_loop()
        consumer = self._consumer = consumer_of(loop)
        request, group = requests.current.get(), object() if is_alone else group
        number, rows = next(self._ids), min(rows, _COUNT_MAX)
        result: asyncio.Future[_O] = loop.create_future()
        self._policy.add(
            number, self._groups.setdefault(group, number), rows, min(length, _COUNT_MAX)
        )
        context = contextvars.copy_context()
        self._waiting[number] = _Call(item, rows, group, is_alone, context, request, result)
        if is_alone and consumer and request:
            consumer.pause_lane_of(request)
            result.add_done_callback(lambda _: consumer.resume_lane_of(request))
        self.reconsider()
        try:
            return await result
        finally:
            del result  # An exception would otherwise be in a cycle with this frame.
            if self._waiting.pop(number, None):
                self._policy.cancel(number)

    def report_off(self, because: str) -> None:
        """Reports why calls are not batched, for `status`. Call it on the replica's event loop."""
        self._reporter.add(off_because=because)

    def count_alone(self, rows: int) -> None:
        """Reports a call that did not go through `submit` as a batch of one, for `status`."""
        self._reporter.add(calls=1, rows=rows)

    # ---- Deciding ----

    def reconsider(self) -> None:
        """Schedules `_decide` for when runnable requests have submitted and replies are sent."""
        if self._will_decide or not self._waiting or len(self._running) >= self._concurrency:
            return
        self._will_decide = True
        if self._consumer:
            self._consumer.when_quiet(self._decide)
        else:
            asyncio.get_running_loop().call_soon(self._decide)

    def _decide(self) -> None:
        self._will_decide = False
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if not self._waiting:
            self._gathering_since = None
            return
        now = time.monotonic()
        self._gathering_since = self._gathering_since or now
        wait_s: float | None = self._gathering_since + _GATHERING_MAX_S - now
        is_closed = self._policy.is_full() or any(call.is_alone for call in self._waiting.values())
        may_gather = not is_closed and now < self._gathering_since + _GATHERING_MAX_S
        if not (may_gather and self._count_incoming()):
            if may_gather and self._claim_another():
                return self.reconsider()
            self._gathering_since = None
            wait_s = 0 if is_closed else self._policy.wait_s()
        if wait_s == 0:
            self._start()
            self.reconsider()
        elif wait_s is not None:
            self._timer = asyncio.get_running_loop().call_later(wait_s, self.reconsider)

    def _claim_another(self) -> bool:
        request = next(iter(self._waiting.values())).request
        return bool(self._consumer and request and self._consumer.claim_from_lane_of(request))

    def _start(self) -> None:
        chosen = memoryview(self._policy.choose()).cast("Q")
        numbers = chosen[: self._count_fitting([self._waiting[number].item for number in chosen])]
        ticket = self._policy.start(numbers.tobytes())
        calls = [self._waiting.pop(number) for number in numbers]
        self._groups = {call.group: self._groups[call.group] for call in self._waiting.values()}
        for call in calls:
            if call.request:
                _thread_counts.enter(call.request)
        task = calls[0].context.run(asyncio.ensure_future, self._run_batch(calls, ticket))
        self._running.add(task)
        if len(self._running) >= self._concurrency:
            self._pause_lane(calls[0].request)

    def _count_fitting(self, items: list[_I]) -> int:
        if self._fits:
            for count in range(1, len(items)):
                try:
                    if not self._fits(items[: count + 1]):
                        return count
                except Exception:  # Keep the smaller batch, which fits. No one call is to blame.
                    return count
        return len(items)

    def _pause_lane(self, request: _native.Request | None) -> None:
        if self._consumer and request and self._consumer.has_siblings():
            self._consumer.pause_lane_of(request)
            timer = asyncio.get_running_loop().call_later(_PAUSE_MAX_S, self._resume_lane)
            self._pause = request, timer

    def _resume_lane(self) -> None:
        if self._pause and self._consumer:
            (request, timer), self._pause = self._pause, None
            timer.cancel()
            self._consumer.resume_lane_of(request)

    # ---- Running ----

    async def _run_batch(self, calls: list[_Call[_I, _O]], ticket: tuple[int, int, int]) -> None:
        failures: list[_Failure] = []
        # Detach from the first request: its end would cancel the batch's calls, and its id would
        # label the batch's logs.
        if len(calls) > 1:
            requests.current.set(None)
        try:
            await self._answer(calls, failures)
        finally:
            for call in calls:
                if call.request:
                    _thread_counts.leave(call.request)
            elsewhere = count_unclaimed(self._consumer, calls[0].request) + self._count_incoming()
            # If one call runs out of memory even alone, the batch's size was not at fault.
            short_counts = [count for count, ran_out in failures if ran_out]
            was_too_large = self._isolates_failures and min(short_counts, default=0) > 1
            self._policy.finish(ticket, bool(failures), was_too_large, elsewhere)
            self._running.discard(asyncio.current_task())
            self.reconsider()
            self._resume_lane()

    async def _answer(self, calls: list[_Call[_I, _O]], failures: list[_Failure]) -> None:
        calls = [call for call in calls if not call.result.done()]
        if not calls:
            return
        try:
            results = await self._run([call.item for call in calls])
            if len(results) != len(calls):
                raise WrongLength(
                    f"{self._name} gave {len(results)} results for a batch of {len(calls)}. "
                    "It must give one for each, in their order"
                )
            for call, result in zip(calls, results, strict=True):
                if not call.result.done():
                    call.result.set_result(result)
        except BaseException as raised:
            ran_out = is_out_of_memory(_ordinary(raised))
            failures.append((len(calls), ran_out))
            if not (self._isolates_failures and len(calls) > 1 and isinstance(raised, Exception)):
                self._fail(calls, _ordinary(raised))
                return
            release_frames(raised)
        else:
            self._reporter.add(calls=len(calls), rows=sum(call.rows for call in calls))
            return

        if ran_out:
            _gpu.empty_caches()
        middle = len(calls) // 2
        await self._answer(calls[:middle], failures)
        await self._answer(calls[middle:], failures)

    def _fail(self, calls: list[_Call[_I, _O]], error: Exception) -> None:
        if is_out_of_memory(error):
            release_frames(error)
        waiting = [call for call in calls if not call.result.done()]
        for call in waiting:
            call.result.set_exception(error)
        if not waiting and calls[0].request:
            errors.report(calls[0].request.request_id, error)


def consumer_of(loop: asyncio.AbstractEventLoop) -> _native.Consumer | None:
    """Returns the loop's consumer; None in a constructor, a script or the user's own loop."""
    owner = getattr(loop.call_soon, "__self__", None)
    return owner if isinstance(owner, _native.Consumer) else None


def count_unclaimed(consumer: _native.Consumer | None, request: _native.Request | None) -> int:
    """Counts the requests that the consumer could claim from the lane of `request`."""
    return consumer.count_waiting_in_lane_of(request) if consumer and request else 0


def contained(function: Callable[[], _O]) -> _O:
    """Calls `function`, and converts the exceptions that a future cannot safely carry."""
    try:
        return function()
    except BaseException as raised:
        if (error := _ordinary(raised)) is raised:
            raise
        raise error from raised


def _ordinary(raised: BaseException) -> Exception:
    """Wraps exceptions such as StopIteration or SystemExit, which break a future or its loop."""
    if isinstance(raised, Exception) and not isinstance(raised, StopIteration):
        return raised
    error = RuntimeError(f"the code raised {raised!r}")
    error.__cause__ = raised
    return error


def is_out_of_memory(error: Exception) -> bool:
    is_hosts = isinstance(error, RuntimeError) and any(
        words in str(error) for words in _HOST_OUT_OF_MEMORY
    )
    return is_hosts or isinstance(error, MemoryError) or _gpu_errors.is_out_of_memory(error)


def release_frames(error: BaseException) -> None:
    """Clears an error's frames, whose variables would keep the batch's tensors alive."""
    for each in _gpu_errors.chain_of(error):
        traceback.clear_frames(each.__traceback__)


class _Reporter:
    """Reports batch counts to the core: the first at once, and then a few times a second."""

    def __init__(self, name: str) -> None:
        self.rows_max = 0
        self._name = texts.cut(name, _TEXT_CHARACTERS_MAX)
        self._counts: dict[str, Any] = {}
        self._is_throttled = False

    def add(self, *, calls: int = 0, rows: int = 0, off_because: str | None = None) -> None:
        counts = self._counts
        for key, count in ("batches", calls > 0), ("calls", calls), ("rows", rows):
            counts[key] = counts.get(key, 0) + count
        counts["largest_rows"] = max(counts.get("largest_rows", 0), rows)
        if off_because:
            counts["off_because"] = texts.cut(off_because, _TEXT_CHARACTERS_MAX)
        if not self._is_throttled:
            self._send()

    def _send(self) -> None:
        loop = asyncio.get_running_loop()
        self._is_throttled = bool(self._counts and consumer_of(loop))
        if self._is_throttled:
            _control.send("batched", name=self._name, rows_max=self.rows_max, **self._counts)
            self._counts = {}
            loop.call_later(_REPORT_PERIOD_S, self._send)
