"""One connection to the core's socket for calls. It carries one call at a time.

The core writes the HTTP that is read here, so this parses no more than the core ever writes.
"""

import os
import socket
import struct
from collections.abc import Callable
from dataclasses import dataclass

from hotdesk.worker.calls import shared_files
from hotdesk.worker.calls.serialization import ADDRESSES, ITEM
from hotdesk.worker.calls.shared_files import FilePool, SharedFile

_READ_BYTES = 64 << 10
_NO_SIGNAL = int(socket.MSG_NOSIGNAL)
_CREDENTIALS = struct.Struct("iII")
_LENGTH = b"\r\ncontent-length: "


@dataclass(slots=True)
class Piece:
    """A whole reply, or one item of a stream."""

    status: int
    body: bytes | memoryview
    is_from_core: bool = False  # If so the body is text. Otherwise it is a packed value.


class Connection:
    def __init__(self, control_path: str, file_pool: FilePool) -> None:
        self.is_stale = False  # If set, it is closed after the current call.
        self._input, self._items = bytearray(), bytearray()
        self._head: bytes | None = None
        self._file_pool = file_pool
        self._files: list[SharedFile] = []  # The current call's. The last is for the result.
        self._socket = socket.socket(socket.AF_UNIX)
        self.fd = self._socket.fileno()
        try:
            self._socket.settimeout(None)
            self._socket.connect(f"\0hotdesk-calls/{os.path.basename(control_path)}")
            peer = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            # Check the peer's uid: anyone may bind a dead server's address, and we unpickle.
            if _CREDENTIALS.unpack(peer)[1] not in (os.geteuid(), 0):
                raise PermissionError("another user has its address")
        except OSError:
            self.close()
            raise

    def send(self, head: bytes, arguments: bytes | SharedFile) -> None:
        """Sends a call, and owns `arguments` if a file. Blocks briefly: the core always reads."""
        if isinstance(arguments, bytes):
            address = shared_files.NOWHERE
        else:
            self._files.append(arguments)
            address, arguments = arguments.address, b""
        self._files.append(self._file_pool.take())
        addresses = ADDRESSES.pack(*self._files[-1].address, *address)
        size = len(addresses) + len(arguments)
        request = b"%bcontent-length: %d\r\n\r\n%b%b" % (head, size, addresses, arguments)
        self._socket.sendall(request, _NO_SIGNAL)

    def ask(self, request: bytes) -> Piece:
        """Sends a request that the core answers itself, at once, and waits for the reply."""
        self._socket.sendall(request, _NO_SIGNAL)
        while not (pieces := self.read(flags=0)[0]):
            pass
        return pieces[0]

    def read(self, flags: int = socket.MSG_DONTWAIT) -> tuple[list[Piece], bool]:
        """Returns the new pieces and whether the reply has ended. Raises OSError if it was cut."""
        try:
            received = self._socket.recv(_READ_BYTES, flags)
        except BlockingIOError:
            return [], False
        if not received:
            raise ConnectionResetError
        self._input += received
        if self._head is None:
            if (end := self._input.find(b"\r\n\r\n")) < 0:
                return [], False
            self._head = bytes(self._input[: end + 2])
            del self._input[: end + 4]
        pieces, has_ended = (
            self._take_whole(self._head) if _LENGTH in self._head else self._take_items()
        )
        if has_ended:
            self.is_stale |= b"\r\nconnection: close" in self._head
            self._head = None
            self._release_files(self._file_pool.give)
        return pieces, has_ended

    def _take_whole(self, head: bytes) -> tuple[list[Piece], bool]:
        start = head.index(_LENGTH) + len(_LENGTH)
        if len(self._input) < int(head[start : head.index(b"\r", start)]):
            return [], False
        piece = Piece(int(head[9:12]), bytes(self._input), b"\r\ncontent-type: " in head)
        self._input.clear()
        if piece.is_from_core:  # Never reuse the files: a timed-out callee may still write to them.
            self._release_files(SharedFile.close)
        elif not piece.body:
            self._files[-1].update_size()
            piece.body = shared_files.view(self._files[-1].address)
        return [piece], True

    def _take_items(self) -> tuple[list[Piece], bool]:
        has_ended = self._take_chunks()
        pieces = []
        while len(self._items) >= ITEM.size:
            status, size = ITEM.unpack_from(self._items)
            if len(self._items) < ITEM.size + size:
                break
            pieces.append(Piece(status, bytes(memoryview(self._items)[ITEM.size :][:size])))
            del self._items[: ITEM.size + size]
        return pieces, has_ended

    def _take_chunks(self) -> bool:
        while (start := self._input.find(b"\r\n") + 2) > 1:
            end = start + int(self._input[:start], 16)
            if len(self._input) < end + 2:
                break
            self._items += self._input[start:end]
            del self._input[: end + 2]
            if end == start:
                return True
        return False

    def _release_files(self, release: Callable[[SharedFile], None]) -> None:
        while self._files:
            release(self._files.pop())

    def close(self) -> None:
        """Also cancels the current call, if there is one."""
        self._socket.close()
        self._release_files(SharedFile.close)
