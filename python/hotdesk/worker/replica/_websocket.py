"""ASGI's WebSocket protocol over a request. src/core/websocket.h describes the messages."""

import asyncio
import base64
import collections
import hashlib
import struct

from hotdesk.spec.adapter import Message, Scope, Service
from hotdesk.worker import _native

_TEXT, _BINARY, _CLOSE, _LAST = 1, 2, 8, 0x80
_NO_CODE, _ABNORMAL = 1005, 1006
_PREFIX = struct.Struct("II")
_KEY_SUFFIX = b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
_CREDIT_BYTES = 64 << 10  # Received bytes are acknowledged in steps of 1/4 of the core's window.
_SENT_BYTES_MAX = 1 << 30
_REASON_BYTES_MAX = 123
_CLOSED_ERRORS = "Disconnected", "WebSocketDisconnect"  # Many apps end by raising these.
_OUR_HEADERS = b"content-length", b"upgrade", b"sec-websocket-accept", b"sec-websocket-extensions"


async def serve(service: Service, request: _native.Request, scope: Scope) -> None:
    headers = scope["headers"]
    offers = b",".join(value for name, value in headers if name == b"sec-websocket-protocol")
    del scope["method"]
    scope.update(
        type="websocket",
        asgi={"version": "3.0", "spec_version": "2.4"},
        scheme="ws",
        subprotocols=list(filter(None, map(str.strip, offers.decode("latin-1").split(",")))),
        extensions={"websocket.http.response": {}},
    )
    socket = _Socket(request, dict(headers)[b"sec-websocket-key"])
    if not service.takes_websockets:
        return await socket.refuse(b"This app takes no WebSockets.")
    try:
        await service.app(scope, socket.receive, socket.send)
    except Exception as error:
        if not socket.close_message or type(error).__name__ not in _CLOSED_ERRORS:
            raise
    if socket.is_accepted and not request.is_answered and not request.is_abandoned:
        await socket.close(1000, "")


class _Socket:
    def __init__(self, request: _native.Request, key: bytes) -> None:
        self.is_accepted = False
        self.close_message: Message | None = None  # Set once either end has closed.
        self._request, self._key = request, key
        self._is_denying = False
        self._inbox: collections.deque[Message] = collections.deque([{"type": "websocket.connect"}])
        self._pieces = bytearray()
        self._owed_bytes = 0
        self._changed = asyncio.Event()
        request.on_message = self._on_piece
        if request.is_abandoned:
            self._on_piece(b"")

    async def receive(self) -> Message:
        while not self._inbox:
            if self.close_message:
                return self.close_message
            self._changed.clear()
            await self._changed.wait()
        message = self._inbox.popleft()
        self._grant_credit()
        return message

    async def send(self, message: Message) -> None:
        kind = message["type"]
        is_undecided = not self.is_accepted and not self._is_denying
        if self.close_message:
            if kind != "websocket.close":  # Apps often close in a `finally`.
                raise _native.Disconnected("the WebSocket has closed")
        elif kind == "websocket.send" and self.is_accepted:
            text = message.get("text")
            if text is not None:
                await self._write(_TEXT, text.encode())
            else:
                await self._write(_BINARY, bytes(memoryview(message["bytes"])))
        elif kind == "websocket.close" and self.is_accepted:
            await self.close(message.get("code") or 1000, message.get("reason") or "")
        elif kind == "websocket.accept" and is_undecided:
            await self._accept(message)
        elif kind == "websocket.close" and is_undecided:
            await self.refuse(b"")
        elif kind.startswith("websocket.http.response.") and not self.is_accepted:
            await self._deny({**message, "type": kind.removeprefix("websocket.")})
        else:
            when = "after" if self.is_accepted else "before"
            raise RuntimeError(f"unexpected ASGI message {kind!r} {when} 'websocket.accept'")

    async def refuse(self, text: bytes) -> None:
        headers = [(b"content-type", b"text/plain"), (b"content-length", b"%d" % len(text))]
        await self._deny({"type": "http.response.start", "status": 403, "headers": headers})
        await self._deny({"type": "http.response.body", "body": text})

    async def close(self, code: int, reason: str) -> None:
        """Sends a close frame. Omits 1005 and 1006, which apps echo but the protocol forbids."""
        reason = reason.encode(errors="replace")[:_REASON_BYTES_MAX].decode(errors="ignore")
        payload = code.to_bytes(2, "big") + reason.encode()
        self._mark_closed(code, reason)
        await self._write(_CLOSE, b"" if code in (_NO_CODE, _ABNORMAL) else payload)

    async def _accept(self, message: Message) -> None:
        digest = hashlib.sha1(self._key + _KEY_SUFFIX, usedforsecurity=False).digest()
        given = message.get("headers") or ()
        headers = [(name, value) for name, value in given if name.lower() not in _OUR_HEADERS]
        headers.append((b"sec-websocket-accept", base64.b64encode(digest)))
        if subprotocol := message.get("subprotocol"):
            headers.append((b"sec-websocket-protocol", subprotocol.encode("latin-1")))
        await self._request.send({"type": "http.response.start", "status": 101, "headers": headers})
        self.is_accepted = True

    async def _deny(self, message: Message) -> None:
        if message.get("status") == 101:
            raise RuntimeError("send 'websocket.accept' in place of a response with the status 101")
        self._is_denying = True
        await self._request.send(message)
        if self._request.is_answered:
            self._mark_closed(_ABNORMAL, "")

    async def _write(self, opcode: int, payload: bytes) -> None:
        """Writes the whole message before any wait, so that several tasks' messages do not mix."""
        if len(payload) > _SENT_BYTES_MAX:
            raise ValueError("a WebSocket message is over 1 GiB. Send it as several")
        body = _PREFIX.pack(opcode, len(payload)) + payload
        await self._request.send(
            {"type": "http.response.body", "body": body, "more_body": opcode != _CLOSE}
        )

    def _on_piece(self, piece: bytes) -> None:
        """Handles a fragment of a client's message. An empty one means the request is abandoned."""
        if not piece:
            return self._mark_closed(_ABNORMAL, "")
        if piece[0] == _CLOSE | _LAST:
            return self._mark_closed(
                int.from_bytes(piece[1:3], "big") or _NO_CODE, piece[3:].decode()
            )
        self._owed_bytes += len(piece)
        self._pieces += memoryview(piece)[1:]
        if piece[0] & _LAST:
            whole, self._pieces = self._pieces, bytearray()
            if piece[0] == _TEXT | _LAST:
                self._inbox.append({"type": "websocket.receive", "text": whole.decode()})
            else:
                self._inbox.append({"type": "websocket.receive", "bytes": bytes(whole)})
            self._changed.set()
        self._grant_credit()

    def _grant_credit(self) -> None:
        """Lets the core send more, unless a whole message is unread. A partial one must finish."""
        if self._owed_bytes >= _CREDIT_BYTES and not self._inbox:
            self._request.grant_credit(self._owed_bytes)
            self._owed_bytes = 0

    def _mark_closed(self, code: int, reason: str) -> None:
        if not self.close_message:
            self.close_message = {"type": "websocket.disconnect", "code": code, "reason": reason}
            self._changed.set()
