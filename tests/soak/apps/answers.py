"""What the apps answer. It follows from a request's number alone, so that a client can check it."""

import os
import zlib

_runs = None


def content(number, size):
    word = b"%d," % number
    return (word * (size // len(word) + 1))[:size]


def digest(body):
    return b"%d %d" % (len(body), zlib.crc32(body))


def note_run(number):
    """Records that a request which must not be repeated has run."""
    global _runs
    _runs = _runs or os.open("runs", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(_runs, b"%d\n" % number)
