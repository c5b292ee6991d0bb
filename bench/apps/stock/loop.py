"""Prints the most texts a second that any way of batching reaches with no server.

It may sort as many texts by length as a server has clients waiting.
"""

import sys
import time

from bench.apps.stock import work


def main(clients: int, seconds: float) -> None:
    answer, texts = work.load(), work.texts(4 * clients)
    answer(texts[:8])

    def rate(size: int) -> float:
        began, done = time.monotonic(), 0
        while time.monotonic() - began < seconds:
            window = sorted(texts[done % len(texts) :][:clients], key=len)
            for first in range(0, clients, size):
                answer(window[first : first + size])
            done += clients
        return done / (time.monotonic() - began)

    print(max(rate(size) for size in (8, 16, 32, 64)))


if __name__ == "__main__":
    main(int(sys.argv[1]), float(sys.argv[2]))
