"""Reads the small files that users write."""

import io
import os

from hotdesk.base.errors import UserError

_TEXT_BYTES_MAX = 16 << 20


def read_bounded(path: str, bytes_max: int, *, kind: str, remedy: str) -> bytes:
    """Reads a file of at most `bytes_max`. `kind` and `remedy` word the error for a larger one."""
    try:
        with open(path, "rb") as file:
            content = file.read(bytes_max + 1)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    if len(content) > bytes_max:
        raise UserError(f"{path} is over {bytes_max >> 20} MiB, the limit for {kind}. {remedy}")
    return content


def read_text(path: str) -> str:
    """Returns the text of an optional UTF-8 file, or "" if there is no such file."""
    if not os.path.isfile(path):
        return ""
    content = read_bounded(path, _TEXT_BYTES_MAX, kind="a text file", remedy="Shorten it")
    try:
        return io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read()
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save the file as UTF-8") from None
