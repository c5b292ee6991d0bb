"""Signs each line that Python code writes to standard output or error: its replica, its request.

The streams are replaced before the user's import, since a logging handler keeps the one it gets.
What a C library or a child process writes goes straight to the descriptor, and is not signed.
"""

import contextlib
import functools
import io
import json
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TextIO

if TYPE_CHECKING:
    import logging

IS_JSON = os.environ.get("_HOTDESK_LOG_FORMAT") == "json"

# Returns the replica and the request that the calling thread works for. A replica replaces it.
identify: Callable[[], dict[str, Any]] = dict

_HELD_BYTES_MAX = 64 << 10  # Of a line that has not ended.


class _Thread(threading.local):
    fields: dict[str, str] | None = None  # Of the line that is being written.
    is_signed = False


_thread = _Thread()
_ours: TextIO | None = None  # The user's code may replace, detach or close `sys.stderr`.


def start() -> None:
    global _ours
    _ours, sys.stdout, sys.stderr = map(_replace, (sys.stderr, sys.stdout, sys.stderr))
    # These keep them open when `sys.stdout` becomes another wrapper of the same buffer.
    sys.__stdout__, sys.__stderr__ = sys.stdout, sys.stderr  # type: ignore[misc, assignment]
    if IS_JSON:
        from hotdesk.base.import_hooks import after_import

        after_import("logging", _note_levels)


@contextlib.contextmanager
def already_prefixed() -> Iterator[None]:
    """For text whose first line names its replica and its request already."""
    _thread.is_signed = True
    try:
        yield
    finally:
        _thread.is_signed = False


def log(level: str, message: str) -> None:
    """A line of hotdesk's own."""
    prefix = "" if IS_JSON else "hotdesk: " if level == "info" else f"hotdesk: {level}: "
    _thread.fields = {"level": level}
    try:
        (_ours or sys.stderr).write(f"{prefix}{message}\n")
    finally:
        _thread.fields = None


def flush() -> None:
    for stream in sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__:
        with contextlib.suppress(Exception):
            stream.flush()  # type: ignore[union-attr]


def _replace(stream: TextIO) -> TextIO:
    wrapper = io.TextIOWrapper(
        _Lines(stream), stream.encoding, stream.errors, line_buffering=True, write_through=True
    )
    wrapper.mode = "w"  # type: ignore[misc]
    return wrapper


def _note_levels(logging: Any) -> None:
    original = logging.StreamHandler.emit

    @functools.wraps(original)
    def emit(handler: object, record: "logging.LogRecord") -> None:
        _thread.fields = {"level": record.levelname.lower(), "logger": record.name}
        try:
            original(handler, record)
        finally:
            _thread.fields = None

    logging.StreamHandler.emit = emit


def _as_object(line: bytes) -> dict[str, Any] | None:
    """The user's own JSON stays JSON, for whatever reads it."""
    if line.startswith(b"{") and line.endswith(b"}"):
        with contextlib.suppress(ValueError, RecursionError):
            return dict(json.loads(line))
    return None


def _as_json(text: bytes, who: dict[str, Any], stream: str) -> bytes:
    """One record, even of several lines, such as a traceback."""
    text = text.strip(b"\r\n")
    if not text:
        return b""
    now = time.time()
    stamp = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(now)) + f".{int(now % 1 * 1000):03}Z"
    theirs = _as_object(text) or {"message": text.decode(errors="replace")}
    record = {"time": stamp, **(_thread.fields or {"stream": stream}), **theirs, **who}
    return json.dumps(record).encode() + b"\n"


def _as_text(text: bytes, who: dict[str, Any], *, is_continued: bool) -> bytes:
    if not who:
        return text
    request = f" {who['request_id']}" if "request_id" in who else ""
    prefix = f"[{who['app']}/{who['deployment']} replica {who['replica']}{request}] ".encode()

    def sign(line: bytes) -> bytes:
        theirs = _as_object(line)
        if theirs is None:
            return prefix + line
        ours = {key: value for key, value in who.items() if key not in theirs}
        if not (ours and theirs):
            return line
        return line[:-1] + b", " + json.dumps(ours).encode()[1:]

    first, *rest = text.removesuffix(b"\n").split(b"\n")
    lines = first if is_continued or _thread.is_signed else sign(first), *map(sign, rest)
    return b"\n".join(lines) + (b"\n" if text.endswith(b"\n") else b"")


class _Unended:
    """One thread's line so far: `print` writes in pieces, which another must not get between."""

    def __init__(self, send: Callable[[bytes, dict[str, Any]], None]) -> None:
        self.text = b""
        self.who: dict[str, Any] = {}
        self._send = send

    def flush(self) -> None:
        text, self.text = self.text, b""
        if text:
            self._send(text, self.who)

    __del__ = flush  # Its thread has ended.


class _Lines(io.BufferedIOBase):
    mode = "wb"

    def __init__(self, stream: TextIO) -> None:
        self.name, self._fd = stream.name, stream.fileno()
        self._thread = threading.local()
        self._open_line: dict[str, Any] | None = None  # Whose line has been written in part.

    @property
    def raw(self) -> "_Lines":
        return self

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._fd

    def isatty(self) -> bool:
        return not IS_JSON and os.isatty(self._fd)

    def write(self, data: Any, /) -> int:
        piece, who, unended = bytes(data), identify(), self._unended()
        if who != unended.who:
            self.flush()
        whole, end, rest = (unended.text + piece).rpartition(b"\n")
        unended.text, unended.who = rest, who
        if end:
            self._send(whole + end, who)
        if len(rest) > _HELD_BYTES_MAX:
            self.flush()
        return len(piece)

    def flush(self) -> None:
        self._unended().flush()

    def _unended(self) -> _Unended:
        mine: dict[str, _Unended] = vars(self._thread)
        return mine.get("line") or mine.setdefault("line", _Unended(self._send))

    def _send(self, text: bytes, who: dict[str, Any]) -> None:
        if IS_JSON:
            text = _as_json(text, who, self.name.strip("<>"))
        else:
            open_line, self._open_line = self._open_line, None if text.endswith(b"\n") else who
            text = _as_text(text, who, is_continued=open_line == who)
            if open_line is not None and open_line != who:
                text = b"\n" + text
        with contextlib.suppress(OSError):  # A log on a full disk must not fail requests.
            while text:
                text = text[os.write(self._fd, text) :]
