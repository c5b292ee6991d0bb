"""Cleans users' text for a control message. The core's JSON takes no NUL or lone surrogate."""


def escaped(text: str) -> str:
    """Replaces NULs and lone surrogates with backslash escapes, so the text may grow."""
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\0")


def cut(text: str, characters_max: int) -> str:
    """Truncates text whose length the core limits. NULs and lone surrogates become "?"."""
    return text[:characters_max].encode(errors="replace").decode().replace("\0", "?")
