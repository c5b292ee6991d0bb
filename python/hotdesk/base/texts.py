"""Users' text, made fit for a control message. The core's JSON takes no NUL or lone surrogate."""


def escaped(text: str) -> str:
    """It may grow."""
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\0")


def cut(text: str, characters_max: int) -> str:
    """For what the core limits in length. Each unfit character becomes a question mark."""
    return text[:characters_max].encode(errors="replace").decode().replace("\0", "?")
