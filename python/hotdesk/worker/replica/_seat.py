"""A replica's side of its seat: what it tells the core of its GPU, and how it gets ready to park.

Nothing here runs on a timer of its own. It all follows from a request's end or from an order.
"""

import asyncio
import os
import threading
from collections import deque
from collections.abc import Awaitable, Callable

from hotdesk.base import errors
from hotdesk.worker import _control, _gpu, _gpu_errors, _native, consumers

_MEASURE_DELAY_S = 0.25  # Reading torch's counters costs more than a small request does.

_consumers: dict[int, _native.Consumer] = {}  # Of all the members of this process.
_ruined = threading.Event()  # They share one CUDA context.


def _stop_claiming() -> None:
    for consumer in [*_consumers.values()]:
        consumer.claims_max = 1  # It counts the whole process's claims, those already made too.


class Seat:
    def __init__(self) -> None:
        self.awake = asyncio.Lock()  # Held by a health check, and for the length of a rest.
        self._has_gpu = bool(os.environ.get("CUDA_VISIBLE_DEVICES"))
        self._peak_bytes = 0
        self._measuring: asyncio.TimerHandle | None = None
        self._resting: asyncio.Task[None] | None = None
        # Any thread may report an error, but only the loop's may talk to the core.
        self._failures: deque[BaseException] = deque()
        self._member = consumers.index()
        errors.listeners.append(self._note_failure)

    def wake(self, consumer: _native.Consumer) -> None:
        """After the constructor, and after each restore."""
        self._consumer = _consumers[self._member] = consumer
        if _ruined.is_set():
            _stop_claiming()
        self.end_rest()
        _control.send("awake", gpu_peak_bytes=self._read_peak())
        consumer.pull()

    def rest(self, finish_work: Callable[[], Awaitable[None]]) -> None:
        self._resting = asyncio.create_task(self._rest(finish_work))

    def end_rest(self) -> None:
        if self._resting:
            self._resting.cancel()
            self._resting = None

    def lift_max_requests(self) -> None:
        self._consumer.claims_max = 0
        if _ruined.is_set():
            _stop_claiming()

    def after_request(self) -> None:
        """While the request still has its slot, so that the next has not been claimed."""
        if self._failures:
            self._examine_failures()
        if not self._has_gpu:
            return
        # The user's code may have swallowed the error. Beside another request, which could be
        # capturing a CUDA graph, the question itself would do harm.
        if self._consumer.running == 1 and self._others_are_idle() and _gpu.has_fatal_error():
            self._give_up("the driver reports an error that only a new process is rid of")
        if not self._measuring:
            self._measuring = asyncio.get_running_loop().call_later(_MEASURE_DELAY_S, self._measure)

    def _others_are_idle(self) -> bool:
        return len(_consumers) == 1 or not any(
            consumer.running for consumer in [*_consumers.values()] if consumer is not self._consumer
        )

    def _note_failure(self, error: BaseException) -> None:
        if consumers.index() == self._member:
            self._failures.append(error)

    def _read_peak(self) -> int:
        self._peak_bytes = max(self._peak_bytes, _gpu.peak_bytes())  # Users reset the counter.
        return self._peak_bytes

    def _measure(self) -> None:
        self._measuring = None
        if self._peak_bytes < self._read_peak():
            _control.send("measured", gpu_peak_bytes=self._peak_bytes)

    def _examine_failures(self) -> None:
        while self._failures:
            error = self._failures.popleft()
            if _gpu_errors.is_out_of_memory(error):
                _control.send("out_of_gpu_memory")
            # An error may only quote a client's text, or another server's.
            if (words := _gpu_errors.find_fatal(error)) and _gpu.has_fatal_error() is not False:
                self._give_up(words)

    def _give_up(self, why: str) -> None:
        if _ruined.is_set():
            return
        _ruined.set()
        _stop_claiming()
        _control.send("fatal_cuda_error", error=why)

    async def _rest(self, finish_work: Callable[[], Awaitable[None]]) -> None:
        await finish_work()
        async with self.awake:
            if self._measuring:
                self._measuring.cancel()
                self._measuring = None
            try:
                if self._others_are_idle():  # Or else the last of them to rest will do it.
                    _gpu.empty_caches()
            except Exception as error:
                self._give_up(_control.describe_error(error))
                return
            _control.send("quiesced", gpu_peak_bytes=self._read_peak())
            # Each turn on the GPU has its own peak, so that the core's estimate can fall.
            self._peak_bytes = 0
            if self._others_are_idle():
                _gpu.reset_peak()
            await asyncio.Event().wait()  # Until `end_rest`.
