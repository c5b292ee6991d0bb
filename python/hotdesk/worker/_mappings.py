"""Reads this process's memory mappings."""

import os
from collections.abc import Iterator


def loaded_libraries(*prefixes: str) -> set[str]:
    return {
        path
        for _, path in read()
        if os.path.basename(path).startswith(prefixes) and os.path.exists(path)
    }


def read() -> Iterator[tuple[str, str]]:
    """Yields the permissions and the path of each mapping."""
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        for line in maps:
            fields = line.rstrip("\n").split(maxsplit=5)
            yield fields[1], fields[5] if len(fields) > 5 else ""
