"""A process's connections to the core's socket for calls, and the threads that read them.

All busy connections are in one epoll set, and any thread may read what is ready there. A replica's
event loop reads for its own calls, which saves two thread switches. A reader thread runs while any
call was made or is awaited elsewhere, since no loop can be relied on to read for that call.

One lock guards everything.
"""

import asyncio
import contextlib
import functools
import resource
import select
import threading
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import Protocol

from hotdesk.worker import event_loop
from hotdesk.worker.calls import serialization, shared_files
from hotdesk.worker.calls._connection import Connection, Piece

CONNECTIONS_MAX = 2048
_IDLE_MAX = 128
_FDS_PER_CONNECTION = 8  # A connection uses up to 3 descriptors. The rest are left to the user.
_FDS_WANTED = 1 << 16

Arguments = bytes | shared_files.SharedFile


class Listener(Protocol):
    """Receives a call's reply, under the pool's lock. Passes the user's callbacks to `defer`."""

    def _on_pieces(self, pieces: list[Piece], has_ended: bool) -> None: ...
    def _on_error(self, error: OSError) -> None: ...


class ConnectionPool:
    def __init__(self, control_path: str) -> None:
        self.lock = threading.RLock()
        self.files = shared_files.FilePool(self.lock)
        self._control_path = control_path
        self._busy_max = min(CONNECTIONS_MAX, _raise_descriptor_limit() // _FDS_PER_CONNECTION)
        self._idle: list[Connection] = []
        self._busy: dict[Listener, Connection] = {}
        self._listeners: dict[int, Listener] = {}  # By descriptor.
        self._waiting: OrderedDict[Listener, tuple[bytes, Arguments]] = OrderedDict()
        self._deferred: deque[Callable[[], None]] = deque()
        self._deferring: set[int] = set()  # The ids of the threads that are in `run_deferred`.

        self._ready = select.epoll()
        self._loops: set[asyncio.AbstractEventLoop] = set()
        self._reader_users = 0
        self._reader_poll: select.epoll | None = None  # Polls `_ready` while the thread is needed.

    # ---- Under the lock ----

    def send(self, listener: Listener, head: bytes, arguments: Arguments) -> None:
        """Sends a call as soon as a connection is free. Takes `arguments` if that is a file."""
        self._waiting[listener] = head, arguments
        self._send_waiting()

    def _send_waiting(self) -> None:
        while self._waiting and len(self._busy) < self._busy_max:
            listener = next(iter(self._waiting))
            try:
                connection = (
                    self._idle.pop() if self._idle else Connection(self._control_path, self.files)
                )
                self._busy[listener], self._listeners[connection.fd] = connection, listener
                self._ready.register(connection.fd, select.EPOLLIN)
                connection.send(*self._waiting.pop(listener))
            except OSError as error:
                self._close(listener)
                listener._on_error(error)

    def cancel(self, listener: Listener) -> None:
        self._close(listener)
        self._send_waiting()

    def _close(self, listener: Listener) -> None:
        if connection := self._take_connection(listener):
            connection.close()
        _, arguments = self._waiting.pop(listener, (b"", b""))
        if not isinstance(arguments, bytes):
            arguments.close()

    def _take_connection(self, listener: Listener) -> Connection | None:
        if connection := self._busy.pop(listener, None):
            del self._listeners[connection.fd]
            with contextlib.suppress(FileNotFoundError):
                self._ready.unregister(connection.fd)
        return connection

    def set_reading(self, listener: Listener, *, is_reading: bool) -> None:
        """Pauses or resumes a stream. A paused one is still read once the core has closed it."""
        if connection := self._busy.get(listener):
            self._ready.modify(connection.fd, select.EPOLLIN if is_reading else 0)

    def defer(self, callbacks: list[Callable[[], None]]) -> None:
        self._deferred += callbacks

    def read_on_loop(self, loop: asyncio.AbstractEventLoop | None) -> bool:
        """Has the running loop read the connections. Returns False if it is not a replica's."""
        if loop is None or not event_loop.is_replica_loop(loop):
            return False
        if loop not in self._loops:
            self._loops.add(loop)
            loop.add_reader(self._ready.fileno(), self._read)
        return True

    def retain_reader_thread(self) -> None:
        if self._reader_poll is None:
            self._reader_poll = select.epoll()
            read = functools.partial(self._run_reader, self._reader_poll)
            threading.Thread(target=read, name="hotdesk-calls", daemon=True).start()
        self._reader_users += 1
        if self._reader_users == 1:
            self._reader_poll.register(self._ready.fileno(), select.EPOLLIN)

    def release_reader_thread(self) -> None:
        self._reader_users -= 1
        if self._reader_poll and not self._reader_users:
            self._reader_poll.unregister(self._ready.fileno())

    def _read_reply(self, listener: Listener) -> None:
        connection = self._busy[listener]
        try:
            pieces, has_ended = connection.read()
        except OSError as error:
            self._close(listener)
            listener._on_error(error)
            return
        if has_ended and self._take_connection(listener):
            if connection.is_stale or len(self._idle) >= _IDLE_MAX:
                connection.close()
            else:
                self._idle.append(connection)
        if pieces or has_ended:
            listener._on_pieces(pieces, has_ended)

    # ---- Outside the lock ----

    def point_at(self, control_path: str) -> None:
        """Sends later calls to another server."""
        with self.lock:
            self._control_path = control_path
            for connection in self._busy.values():
                connection.is_stale = True
            while self._idle:
                self._idle.pop().close()

    def listeners(self) -> list[Listener]:
        """Returns the calls that have been sent and have not ended."""
        with self.lock:
            return [*self._busy, *self._waiting]

    def _run_reader(self, reader_poll: select.epoll) -> None:
        while True:
            reader_poll.poll(-1, 1)
            self._read()

    def _read(self) -> None:
        with self.lock:
            for fd, _ in self._ready.poll(0, 64):
                if listener := self._listeners.get(fd):
                    self._read_reply(listener)
            self._send_waiting()
        self.run_deferred()

    def store_arguments(self, parts: serialization.Parts, size: int) -> Arguments:
        """Puts large arguments in a shared file, unless the call must queue, as any number may."""
        if size < shared_files.BYTES_MIN or self._waiting or not shared_files.can_share():
            return b"".join(parts)
        file = self.files.take()
        try:
            shared_files.write(file.address, parts)
        except BaseException:
            file.close()
            raise
        file.update_size()
        return file

    def run_deferred(self) -> None:
        """Runs deferred callbacks, never nested, so that a long chain of calls does not recurse."""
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
        """Closes sockets in a forked child, where they would keep cancelled calls alive."""
        for connection in *self._idle, *self._busy.values():
            connection.close()
        self._ready.close()
        self.files.abandon()


def _raise_descriptor_limit() -> int:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    raised = max(soft, min(hard, _FDS_WANTED))
    resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
    return raised
