"""Printing tables and verdicts. Every figure is the median of its rounds."""

import math
from collections.abc import Collection
from statistics import median

from bench._run import Samples


def of(samples: Samples, name: str) -> float:
    """NaN for a contender that did not run, and so for any ratio with it."""
    return median(samples[name]) if name in samples else math.nan


def over_best(samples: Samples, peers: Collection[str]) -> float:
    """hotdesk's rate over the highest of theirs. NaN unless all of them ran."""
    rates = [of(samples, name) for name in peers]
    return math.nan if any(map(math.isnan, rates)) else of(samples, "hotdesk") / max(rates)


def table(title: str, samples: Samples, *, digits: int = 0) -> None:
    print(f"\n{title}\n  {'':15}{'median':>10}{'range':>22}{'hotdesk / this':>18}")
    for name, values in samples.items():
        middle, low, high = (f"{pick(values):,.{digits}f}" for pick in (median, min, max))
        ratio = of(samples, "hotdesk") / median(values) if median(values) else math.nan
        shown = "" if name == "hotdesk" or math.isnan(ratio) else _round(ratio)
        print(f"  {name:15}{middle:>10}{f'{low} to {high}':>22}{shown:>18}".rstrip())


def target(what: str, value: float, *, at_least: float = 0, at_most: float = math.inf) -> None:
    bound = f"at least {at_least:g}" if at_least else f"at most {at_most:g}"
    if math.isnan(value):
        print(f"  not measured: {what} ({bound})", flush=True)
    else:
        verdict = "met" if at_least <= value <= at_most else "MISSED"
        print(f"  {verdict}: {what} is {_round(value)} ({bound})", flush=True)


def _round(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"
