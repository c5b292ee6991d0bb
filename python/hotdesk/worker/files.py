"""Reading the small files that users write."""

from hotdesk.worker.errors import UserError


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
