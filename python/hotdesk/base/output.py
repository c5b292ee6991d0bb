"""Prefixes each line that Python code writes to stdout or stderr with its replica and request.

The streams are replaced before the user's import, since a logging handler keeps the one it gets.
What a C library or a child process writes goes straight to the descriptor, with no prefix.
"""

import contextlib
import io
import json
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from hotdesk.base.import_hooks import after_import, replacing

IS_JSON = os.environ.get("_HOTDESK_LOG_FORMAT") == "json"

# Returns the calling thread's replica and request, as log fields. A replica sets this hook.
identify: Callable[[], dict[str, Any]] = dict

_PARTIAL_BYTES_MAX = 64 << 10  # A partial line is written out beyond this.


class _Thread(threading.local):
    fields: dict[str, str] | None = None  # JSON fields of the line that is being written.
    is_prefixed = False


_thread = _Thread()
_own_stderr: TextIO | None = None  # For our log, as user code may replace or close `sys.stderr`.


def start() -> None:
    global _own_stderr
    _own_stderr, sys.stdout, sys.stderr = map(_replace, (sys.stderr, sys.stdout, sys.stderr))
    # These references keep the streams open if user code wraps `sys.stdout.buffer` again.
    sys.__stdout__, sys.__stderr__ = sys.stdout, sys.stderr  # type: ignore[misc, assignment]
    if IS_JSON:
        after_import("logging", _capture_levels)


@contextlib.contextmanager
def already_prefixed() -> Iterator[None]:
    """Omits the prefix from the first line of what is written, which already has one."""
    _thread.is_prefixed = True
    try:
        yield
    finally:
        _thread.is_prefixed = False


def log(level: str, message: str) -> None:
    """Writes one of hotdesk's own log lines."""
    prefix = "" if IS_JSON else "hotdesk: " if level == "info" else f"hotdesk: {level}: "
    _thread.fields = {"level": level}
    try:
        (_own_stderr or sys.stderr).write(f"{prefix}{message}\n")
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


def _capture_levels(logging: Any) -> None:
    original = logging.StreamHandler.emit

    @replacing(logging.StreamHandler, "emit")
    def emit(handler: object, record: Any) -> None:
        _thread.fields = {"level": record.levelname.lower(), "logger": record.name}
        try:
            original(handler, record)
        finally:
            _thread.fields = None


def _as_object(line: bytes) -> dict[str, Any] | None:
    """Parses a line that is a JSON object, so that it gets fields in place of a prefix."""
    if line.startswith(b"{") and line.endswith(b"}"):
        with contextlib.suppress(ValueError, RecursionError):
            return dict(json.loads(line))
    return None


def _as_json(text: bytes, writer: dict[str, Any], stream: str) -> bytes:
    """Formats text as one JSON record, even if it has several lines, as a traceback does."""
    text = text.strip(b"\r\n")
    if not text:
        return b""
    now = time.time()
    stamp = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(now)) + f".{int(now % 1 * 1000):03}Z"
    printed = _as_object(text) or {"message": text.decode(errors="replace")}
    record = {"time": stamp, **(_thread.fields or {"stream": stream}), **printed, **writer}
    return json.dumps(record).encode() + b"\n"


def _as_text(text: bytes, writer: dict[str, Any], *, is_continued: bool) -> bytes:
    if not writer:
        return text
    request = f" {writer['request_id']}" if "request_id" in writer else ""
    prefix = (
        f"[{writer['app']}/{writer['deployment']} replica {writer['replica']}{request}] ".encode()
    )

    def add_prefix(line: bytes) -> bytes:
        printed = _as_object(line)
        if printed is None:
            return prefix + line
        missing = {key: value for key, value in writer.items() if key not in printed}
        if not (missing and printed):
            return line
        return line[:-1] + b", " + json.dumps(missing).encode()[1:]

    first, *rest = text.removesuffix(b"\n").split(b"\n")
    lines = (
        first if is_continued or _thread.is_prefixed else add_prefix(first),
        *map(add_prefix, rest),
    )
    return b"\n".join(lines) + (b"\n" if text.endswith(b"\n") else b"")


class _PartialLine:
    """A thread's unfinished line. `print` writes in pieces, and threads must not interleave."""

    def __init__(self, send: Callable[[bytes, dict[str, Any]], None]) -> None:
        self.text = b""
        self.writer: dict[str, Any] = {}
        self._send = send

    def flush(self) -> None:
        text, self.text = self.text, b""
        if text:
            self._send(text, self.writer)

    __del__ = flush  # Runs when the thread ends.


class _Lines(io.BufferedIOBase):
    mode = "wb"

    def __init__(self, stream: TextIO) -> None:
        self.name, self._fd = stream.name, stream.fileno()
        self._thread = threading.local()
        self._open_line: dict[str, Any] | None = None  # Who left the output in mid-line, if anyone.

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
        piece, writer, partial = bytes(data), identify(), self._partial_line()
        if writer != partial.writer:
            self.flush()
        whole, end, rest = (partial.text + piece).rpartition(b"\n")
        partial.text, partial.writer = rest, writer
        if end:
            self._send(whole + end, writer)
        if len(rest) > _PARTIAL_BYTES_MAX:
            self.flush()
        return len(piece)

    def flush(self) -> None:
        self._partial_line().flush()

    def _partial_line(self) -> _PartialLine:
        state: dict[str, _PartialLine] = vars(self._thread)
        return state.get("line") or state.setdefault("line", _PartialLine(self._send))

    def _send(self, text: bytes, writer: dict[str, Any]) -> None:
        if IS_JSON:
            text = _as_json(text, writer, self.name.strip("<>"))
        else:
            open_line, self._open_line = self._open_line, None if text.endswith(b"\n") else writer
            text = _as_text(text, writer, is_continued=open_line == writer)
            if open_line is not None and open_line != writer:
                text = b"\n" + text
        with contextlib.suppress(OSError):  # A log on a full disk must not fail requests.
            while text:
                text = text[os.write(self._fd, text) :]
