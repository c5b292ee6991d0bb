"""One handler with `--auto-batch` and without. `./dev gpu-check` measures the same."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from statistics import median

from bench.apps.stock import work

CLIENTS = 16
GAIN_MIN = 2.5
LATENCY_RATIO_MAX = 1.05

_TEXTS = work.texts(2 * CLIENTS)
_WARM_UP_ROUNDS = 4  # The first batches are checked against lone runs.

Ask = Callable[[str], object]


@dataclass(frozen=True)
class Comparison:
    """Each pair is without, and then with."""

    requests_per_s: tuple[float, float]
    latency_s: tuple[float, float]  # The median, for one client.
    latency_ratio: float  # The median over texts.
    wrong_count: int

    @property
    def gain(self) -> float:
        return self.requests_per_s[1] / self.requests_per_s[0]


def compare(plain: Ask, batched: Ask, *, rounds: int) -> Comparison:
    """Both are up, but only one works at a time."""
    plain(_TEXTS[0])
    batched(_TEXTS[0])
    expected: dict[str, object] = {}
    latencies: dict[Ask, list[float]] = {plain: [], batched: []}
    wrong: list[str] = []

    def ask(whom: Ask, text: str) -> float:
        started = time.perf_counter()
        answer = whom(text)
        took_s = time.perf_counter() - started
        if expected.setdefault(text, answer) != answer:
            wrong.append(text)
        return took_s

    # They take turns at each text, and at going first, so that noise hurts both alike.
    for number, text in enumerate(_TEXTS * rounds):
        for whom in (batched, plain) if number % 2 else (plain, batched):
            latencies[whom].append(ask(whom, text))

    def load(whom: Ask, count_each: int) -> float:
        def send(client: int) -> None:
            for number in range(count_each):
                ask(whom, _TEXTS[(client + 7 * number) % len(_TEXTS)])

        started = time.perf_counter()
        with ThreadPoolExecutor(CLIENTS) as clients:
            list(clients.map(send, range(CLIENTS)))
        return CLIENTS * count_each / (time.perf_counter() - started)

    load(batched, _WARM_UP_ROUNDS)
    rates = [(load(plain, 2), load(batched, 8)) for _ in range(rounds)]
    return Comparison(
        (median(rate for rate, _ in rates), median(rate for _, rate in rates)),
        (median(latencies[plain]), median(latencies[batched])),
        median(b / a for a, b in zip(latencies[plain], latencies[batched], strict=True)),
        len(wrong),
    )
