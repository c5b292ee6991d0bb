"""What the apps answer. It follows from a request's number alone, so that a client can check it."""

import zlib


def content(number, size):
    word = b"%d," % number
    return (word * (size // len(word) + 1))[:size]


def digest(body):
    return describe(len(body), zlib.crc32(body))


def describe(size, checksum):
    return b"%d %d" % (size, checksum)
