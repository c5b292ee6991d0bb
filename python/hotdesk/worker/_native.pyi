"""The C extension, whose source is in native/."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from hotdesk.spec.adapter import Message, Scope

WIRE_FD: int

class Disconnected(OSError):
    """Raised by `send` once no one waits for the reply, if the request is cancelled for it."""

def send_control(wire_fd: int, json: str, /) -> None: ...
def receive_control() -> tuple[bytes, int]:
    """Blocks. The second item is a descriptor that came along, or -1."""

def addresses_in(namespace: dict[Any, Any], /) -> bytes:
    """The `id` of each key and its value in turn, as C pointers."""

def die_with_parent() -> None: ...

class Request:
    task: asyncio.Task[None] | None
    threads: int
    is_cancelled: bool  # Without it, `send` does nothing once the request is gone.
    on_message: Callable[[bytes], None] | None  # Gets each WIRE_MESSAGE of a WebSocket.
    @property
    def id(self) -> int:
        """The core's own name for it, where `request_id` may be the client's."""
    @property
    def arrived_ns(self) -> int:
        """When it joined the queue, as `time.monotonic_ns` counts."""
    @property
    def request_id(self) -> str: ...
    @property
    def headers(self) -> list[tuple[bytes, bytes]]: ...
    @property
    def is_answered(self) -> bool: ...
    @property
    def is_abandoned(self) -> bool: ...
    @property
    def is_listening(self) -> bool:
        """Whether the app has ever waited for `http.disconnect`."""
    def receive(self) -> Awaitable[Message]: ...
    def send(self, message: Message, /) -> Awaitable[None]: ...
    def begin(self) -> None:
        """Before any of the user's code. Until then, a crash puts the request back."""
    def fail(self) -> None:
        """Has the core answer 500, or cut a reply that has started."""
    def grant_credit(self, size_bytes: int, /) -> None:
        """Lets the core send so much more to `on_message`."""
    def end(self) -> None:
        """Gives the slot back."""

class Consumer:
    claims_max: int  # How many requests its process takes in all; 0 for no limit.
    def __init__(
        self,
        *,
        loop: asyncio.AbstractEventLoop,
        wire_fd: int,
        ring_fd: int,
        place: int,
        slots: list[int],
        scope: dict[str, Any],
        on_request: Callable[[Request, Scope], None],
        on_gone: Callable[[Request, bool], None],  # True if its client has only left.
        on_control: Callable[[bytes], None],
    ) -> None: ...
    @property
    def running(self) -> int: ...
    def pull(self) -> None:
        """Starts claiming requests."""
    def read(self) -> None:
        """For when the socket is readable."""
    def call_soon(self, *arguments: Any, **keywords: Any) -> asyncio.Handle:
        """Must replace the loop's own."""
    def when_quiet(self, callback: Callable[[], None], /) -> None:
        """Calls it once, when the loop has nothing ready to run, and before the next claim."""
    def count_waiting_in_lane_of(self, request: Request, /) -> int:
        """How many are on offer in the lane of this request."""
    def claim_from_lane_of(self, request: Request, /) -> bool:
        """Claims one if that lane has any, even beside an idle sibling."""
    def has_siblings(self) -> bool: ...
    def pause_lane_of(self, request: Request, /) -> None:
        """Claims nothing from that lane until `resume_lane_of`."""
    def resume_lane_of(self, request: Request, /) -> None: ...

class BatchPolicy:
    """src/policy/queue/batch.h."""

    def limit(self, rows_max: int, concurrency: int, wait_s: float, /) -> None:
        """A negative wait is for as long as it pays."""
    def add(self, number: int, group: int, rows: int, length: int, /) -> None: ...
    def cancel(self, number: int, /) -> None: ...
    def is_full(self) -> bool: ...
    def wait_s(self) -> float | None: ...
    def choose(self) -> list[int]: ...
    def start(self, count: int, /) -> tuple[int, int, int]:
        """Starts the first so many of those chosen, and returns a ticket."""
    def finish(
        self, ticket: tuple[int, int, int], has_failed: bool, ran_out: bool, unclaimed: int, /
    ) -> None: ...
