"""A process's lines to the core, and who reads from them.

All busy lines are in one epoll set, and any thread may read what is ready there. A replica's event
loop does so for its own calls, which spares them two changes of thread. A thread of ours does so
while there is a call that such a loop may neglect: one that was made or is awaited elsewhere.

One lock guards everything.
"""

import asyncio
import contextlib
import resource
import select
import threading
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import Protocol

from hotdesk.worker import event_loop
from hotdesk.worker.calls import serialization, shared_files
from hotdesk.worker.calls._connection import Line, Piece

LINES_MAX = 2048
_IDLE_LINES_MAX = 128
_DESCRIPTORS_PER_LINE = 8  # A line holds up to three. The rest are left for the user's code.
_DESCRIPTORS_WANTED = 1 << 16

Arguments = bytes | shared_files.SharedFile


class Listener(Protocol):
    """These run under the lock. What must not, they hand to `ConnectionPool.defer`."""

    def _hear(self, pieces: list[Piece], has_ended: bool) -> None: ...
    def _lose(self, error: OSError) -> None: ...


class ConnectionPool:
    def __init__(self, control_path: str) -> None:
        self.lock = threading.RLock()
        self.spares = shared_files.Spares(self.lock)
        self._control_path = control_path
        self._lines_max = min(LINES_MAX, _raise_descriptor_limit() // _DESCRIPTORS_PER_LINE)
        self._idle: list[Line] = []
        self._lines: dict[Listener, Line] = {}
        self._listeners: dict[int, Listener] = {}  # By descriptor.
        self._waiting: OrderedDict[Listener, tuple[bytes, Arguments]] = OrderedDict()  # For lines.
        self._deferred: deque[Callable[[], None]] = deque()
        self._deferring: set[int] = set()  # Threads.

        self._ready = select.epoll()
        self._loops: set[asyncio.AbstractEventLoop] = set()
        self._neglected = 0
        self._duty: select.epoll | None = None  # Holds `_ready` while the thread is to read.

    # ---- Under the lock ----

    def send(self, listener: Listener, head: bytes, arguments: Arguments) -> None:
        """Takes a file."""
        self._waiting[listener] = head, arguments
        self._send_waiting()

    def _send_waiting(self) -> None:
        while self._waiting and len(self._lines) < self._lines_max:
            listener = next(iter(self._waiting))
            try:
                line = self._idle.pop() if self._idle else Line(self._control_path, self.spares)
                self._lines[listener], self._listeners[line.fd] = line, listener
                self._ready.register(line.fd, select.EPOLLIN)
                line.send(*self._waiting.pop(listener))
            except OSError as error:
                self._hang_up(listener)
                listener._lose(error)

    def hang_up(self, listener: Listener) -> None:
        self._hang_up(listener)
        self._send_waiting()

    def _hang_up(self, listener: Listener) -> None:
        if line := self._take_line(listener):
            line.close()
        _, arguments = self._waiting.pop(listener, (b"", b""))
        if not isinstance(arguments, bytes):
            arguments.close()

    def _take_line(self, listener: Listener) -> Line | None:
        if line := self._lines.pop(listener, None):
            del self._listeners[line.fd]
            with contextlib.suppress(FileNotFoundError):
                self._ready.unregister(line.fd)
        return line

    def pace(self, listener: Listener, *, is_reading: bool) -> None:
        """A line that is not read is still heard out once the core has closed it."""
        if line := self._lines.get(listener):
            self._ready.modify(line.fd, select.EPOLLIN if is_reading else 0)

    def defer(self, callbacks: list[Callable[[], None]]) -> None:
        self._deferred += callbacks

    def enlist(self, loop: asyncio.AbstractEventLoop | None) -> bool:
        """Has the running loop read the lines, if it can be relied on to."""
        if loop is None or not event_loop.is_replica_loop(loop):
            return False
        if loop not in self._loops:
            self._loops.add(loop)
            loop.add_reader(self._ready.fileno(), self._read)
        return True

    def add_neglected(self) -> None:
        if self._duty is None:
            self._duty = select.epoll()
            thread = threading.Thread(target=self._attend, args=[self._duty], name="hotdesk-calls")
            thread.daemon = True
            thread.start()
        self._neglected += 1
        if self._neglected == 1:
            self._duty.register(self._ready.fileno(), select.EPOLLIN)

    def remove_neglected(self) -> None:
        self._neglected -= 1
        if self._duty and not self._neglected:
            self._duty.unregister(self._ready.fileno())

    def point_at(self, control_path: str) -> None:
        self._control_path = control_path
        for line in self._lines.values():
            line.is_stale = True
        while self._idle:
            self._idle.pop().close()

    def _read_line(self, listener: Listener) -> None:
        line = self._lines[listener]
        try:
            pieces, has_ended = line.read()
        except OSError as error:
            self._hang_up(listener)
            listener._lose(error)
            return
        if has_ended and self._take_line(listener):
            if line.is_stale or len(self._idle) >= _IDLE_LINES_MAX:
                line.close()
            else:
                self._idle.append(line)
        if pieces or has_ended:
            listener._hear(pieces, has_ended)

    # ---- Outside it ----

    def listeners(self) -> list[Listener]:
        """Of the calls that have been sent and have not ended."""
        with self.lock:
            return [*self._lines, *self._waiting]

    def _attend(self, duty: select.epoll) -> None:
        while True:
            duty.poll(-1, 1)
            self._read()

    def _read(self) -> None:
        with self.lock:
            for fd, _ in self._ready.poll(0, 64):
                if listener := self._listeners.get(fd):
                    self._read_line(listener)
            self._send_waiting()
        self.run_deferred()

    def wrap(self, parts: serialization.Parts, size: int) -> Arguments:
        """Calls that wait for a line are not limited in number, so they get no descriptor."""
        if size < shared_files.BYTES_MIN or self._waiting or not shared_files.can_share():
            return b"".join(parts)
        file = self.spares.take()
        try:
            shared_files.write(file.address, parts)
        except BaseException:
            file.close()
            raise
        file.note_written()
        return file

    def run_deferred(self) -> None:
        """Never nested, so that a long chain of calls is no deep recursion."""
        if not self._deferred or self.is_calling_back():
            return
        self._deferring.add(threading.get_ident())
        try:
            while callback := self._take_deferred():
                callback()
        finally:
            self._deferring.remove(threading.get_ident())

    def _take_deferred(self) -> Callable[[], None] | None:
        with self.lock:
            return self._deferred.popleft() if self._deferred else None

    def is_calling_back(self) -> bool:
        return threading.get_ident() in self._deferring

    def is_locked_here(self) -> bool:
        return bool(self.lock._is_owned())  # type: ignore[attr-defined]

    def abandon(self) -> None:
        """In a forked child, whose copies would keep the parent's cancelled calls alive."""
        for line in *self._idle, *self._lines.values():
            line.close()
        self._ready.close()
        self.spares.abandon()


def _raise_descriptor_limit() -> int:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    raised = max(soft, min(hard, _DESCRIPTORS_WANTED))
    resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
    return raised
