"""Reading the small files that users write."""

import codecs

from hotdesk.base.errors import UserError

_MARKS = (  # UTF-32's first, because its little-endian mark starts with UTF-16's.
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
    ((codecs.BOM_UTF8,), "utf-8-sig"),
)


def read_bounded(path: str, bytes_max: int, *, kind: str, remedy: str) -> bytes:
    """`kind` completes "the limit for ...", and `remedy` is what to do beyond it."""
    try:
        with open(path, "rb") as file:
            content = file.read(bytes_max + 1)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    if len(content) > bytes_max:
        raise UserError(f"{path} is over {bytes_max >> 20} MiB, the limit for {kind}. {remedy}")
    return content


def encoding_of(content: bytes) -> str:
    """For text that begins with a byte-order mark or with ASCII. PowerShell writes UTF-16."""
    if content[:2].count(0) == 1:
        return "utf-16-le" if content[0] else "utf-16-be"
    return next((name for marks, name in _MARKS if content.startswith(marks)), "utf-8")
