"""Clients that check every byte of their answers, and that sometimes vanish instead.

They speak HTTP by hand, so as to be quick, to stop at any byte, and to notice a byte too many."""

import asyncio
import socket
import struct
import time
from dataclasses import dataclass

from soak.apps.answers import content, digest

PATIENCE_S = 120
SPILLED_BYTES = 4_300_000
_VANISHING, _VANISHING_FROM_TRANSFERS = 0.03, 0.5
# In the ring; fetched; in shared memory or several frames; beyond a stream's credit; in a file.
_SIZES = {0: 50, 100: 800, 9_000: 120, 140_000: 20, 600_000: 4, SPILLED_BYTES: 1}
_UPGRADE = (
    "Upgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Version: 13\r\n"
    "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n"
)
_BINARY, _CLOSE = 2, 8

# How often each kind of request is made of each app.
MIXES = {
    "front": {
        **{"plain": 68, "upload": 14, "stream": 8, "slow": 2, "socket": 3},
        **{"transfer": 2, "background": 1, "pool": 1, "thread": 1},
    },
    "graph": {"call": 10, "batch": 8, "relay": 2, "pool": 1},
    "left": {"gpu": 1},
    "right": {"gpu": 1},
    "keeper": {"gpu": 1},
}
JOBS = "transfer", "background", "pool", "thread"


class Failure(Exception):
    """What a fault may cause: a status, a WebSocket's close code, or "cut"."""

    def __init__(self, kind, text=b""):
        super().__init__(kind, text[:300])
        self.kind = kind


class Wrong(Exception):
    """What nothing excuses."""


class _Vanish(Exception):
    pass


@dataclass
class Request:
    app: str
    kind: str
    number: int
    size: int
    pieces: int

    def __str__(self):
        return f"/{self.app}/{self.kind}/{self.number}/{self.size}/{self.pieces}"


class Client:
    """Makes one request at a time of one app, on a connection that it keeps while it can."""

    def __init__(self, port, app, ledger, chance):
        self._port, self.app, self._ledger, self._chance = port, app, ledger, chance
        self._reader = self._writer = None
        self._steps_left = -1
        self.waiting_since_s, self.request = None, None

    async def ask(self, *, may_vanish=True, kind=None, size=None):
        """Returns whether the request was answered."""
        request = self.request = self._invent(
            kind or self._pick(MIXES[self.app]), size or self._pick(_SIZES)
        )
        share = _VANISHING_FROM_TRANSFERS if request.kind == "transfer" else _VANISHING
        vanishes = may_vanish and self._chance.random() < share
        self._steps_left = self._chance.randrange(3 + request.pieces) if vanishes else -1
        self.waiting_since_s = time.monotonic()
        try:
            try:
                await (self._converse if request.kind == "socket" else self._exchange)(request)
            except (OSError, asyncio.IncompleteReadError) as error:
                raise Failure("cut", repr(error).encode()) from None
            self._ledger.outcomes[request.kind] += 1
            return True
        except _Vanish:
            self._ledger.outcomes["vanished"] += 1
        except Failure as failure:
            self._ledger.note_failure(request, self.app, failure, self.waiting_since_s)
        except (Wrong, ValueError) as error:
            self._ledger.complain(f"{request} got a wrong answer: {error}")
        finally:
            self.waiting_since_s = None
        self.hang_up(is_rude=self._chance.random() < 0.5)
        return False

    def hang_up(self, *, is_rude=False):
        if self._writer and not self._writer.is_closing():
            if is_rude:  # A reset.
                raw = self._writer.get_extra_info("socket")
                raw.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self._writer.transport.abort()
        self._reader = self._writer = None

    def _pick(self, weights):
        return self._chance.choices(list(weights), weights.values())[0]

    def _invent(self, kind, size):
        has_pieces = kind in ("stream", "relay", "socket") and size < 1_000_000
        pieces = self._chance.randint(2, 6) if has_pieces else 1
        return Request(self.app, kind, self._ledger.take_number(), size, pieces)

    async def _step(self):
        """A point at which a client may vanish."""
        self._steps_left -= 1
        if self._steps_left == -1:
            await asyncio.sleep(self._chance.choice([0, 0.001, 0.02]))
            raise _Vanish

    async def _send(self, data):
        if not self._writer:
            self._reader, self._writer = await asyncio.open_connection("127.0.0.1", self._port)
        if self._writer.is_closing():
            raise ConnectionResetError
        self._writer.write(
            data[: self._chance.randrange(len(data))] if self._steps_left == 0 else data
        )
        await self._step()
        await self._step()

    # ---- HTTP ----

    async def _begin(self, request, method, headers, body=b""):
        """Returns the reply's status and headers."""
        head = f"{method} {request} HTTP/1.1\r\nHost: soak\r\nX-Request-ID: {request.number}\r\n"
        await self._send(f"{head}{headers}\r\n".encode() + body)
        first, *lines = (await self._reader.readuntil(b"\r\n\r\n"))[:-4].split(b"\r\n")
        fields = dict(line.split(b": ", 1) for line in lines)
        if (
            not first.startswith(b"HTTP/1.1 ")
            or fields.get(b"x-request-id") != b"%d" % request.number
        ):
            raise Wrong(first, fields)
        if b"server-timing" in fields:
            self._ledger.note_reached(request.number)
        return int(first[9:12]), fields

    async def _read_body(self, fields):
        await self._step()
        if b"content-length" in fields:
            return await self._reader.readexactly(int(fields[b"content-length"]))
        chunks = []
        while size := int(await self._reader.readuntil(b"\r\n"), 16):
            chunks.append((await self._reader.readexactly(size + 2))[:-2])
            await self._step()
        await self._reader.readexactly(2)
        return b"".join(chunks)

    async def _exchange(self, request):
        expected = content(request.number, request.size) * request.pieces
        method = "POST" if self.app == "graph" or request.kind in JOBS else "GET"
        headers, body = "", b""
        if request.kind == "upload":
            method, body, expected = "POST", expected, digest(expected)
            headers = f"Content-Length: {len(body)}\r\n"
            if body and self._chance.random() < 0.3:
                headers = "Transfer-Encoding: chunked\r\n"
                body = b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)
        status, fields = await self._begin(request, method, headers, body)
        answer = await self._read_body(fields)
        if status != 200:
            raise Failure(status, answer)
        if answer != expected:
            raise Wrong(f"{len(answer)} bytes, from {answer[:60]}")
        if self.app == "keeper":
            self._ledger.note_state(self.app, fields[b"x-state"], self.waiting_since_s)
        if fields.get(b"connection") == b"close":
            self.hang_up()

    # ---- WebSockets ----

    async def _converse(self, request):
        status, fields = await self._begin(request, "GET", _UPGRADE)
        if status != 101:
            raise Failure(status, await self._read_body(fields))
        for piece in range(request.pieces):
            await self._echo(_BINARY, content(request.number, request.size + piece))
        await self._echo(_CLOSE, struct.pack("!H", 1000))
        if extra := await self._reader.read():
            raise Wrong(f"{extra[:60]} follows the close")
        self.hang_up()

    async def _echo(self, opcode, message):
        size = len(message)
        if size < 126:
            length = struct.pack("B", 0x80 | size)
        else:
            length = (
                struct.pack("!BH", 0xFE, size) if size < 1 << 16 else struct.pack("!BQ", 0xFF, size)
            )
        await self._send(bytes([0x80 | opcode]) + length + bytes(4) + message)  # A mask of zeros.

        answer, first = b"", 0
        while not first & 0x80:
            first, size = await self._reader.readexactly(2)
            if size >= 126:
                size = int.from_bytes(
                    await self._reader.readexactly(2 if size == 126 else 8), "big"
                )
            payload = await self._reader.readexactly(size)
            if first & 0xF == _CLOSE and payload != message:
                raise Failure(int.from_bytes(payload[:2], "big"), payload[2:])
            if first & 0xF > _CLOSE:  # A ping.
                first = 0
            else:
                answer += payload
        if answer != message:
            raise Wrong(f"a message of {len(answer)} bytes, from {answer[:60]}")
