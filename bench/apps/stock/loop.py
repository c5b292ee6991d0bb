"""Prints the most texts a second that any way of batching reaches with no server.

It may sort as many texts by length as a server has clients waiting.
"""

import sys
import time

from bench.apps.stock import work


def main(clients: int, seconds: float) -> None:
    answer, texts = work.load(), work.texts(4 * clients)
    answer(texts[:8])

    def rate(size: int, seconds: float) -> float:
        began, done = time.monotonic(), 0
        while time.monotonic() - began < seconds:
            window = sorted(texts[done % len(texts) :][:clients], key=len)
            for first in range(0, clients, size):
                answer(window[first : first + size])
            done += clients
        return done / (time.monotonic() - began)

    # The greatest of several noisy rates would flatter it, so the winner is timed again.
    best = max((8, 16, 32, 64), key=lambda size: rate(size, seconds / 6))
    print(rate(best, seconds))


if __name__ == "__main__":
    main(int(sys.argv[1]), float(sys.argv[2]))
