"""Taking turns: how every figure is sampled."""

import sys
from collections.abc import Callable
from dataclasses import dataclass

from bench import _servers

Samples = dict[str, list[float]]  # By contender, one for each round.


@dataclass(frozen=True, kw_only=True)
class Run:
    contenders: list[str]
    quick: bool

    def sample(
        self,
        work: _servers.Work,
        measure: Callable[[_servers.Server, int], dict[str, float]],
        *,
        rounds: int = 3,
        no_server: Callable[[], dict[str, float]] | None = None,
    ) -> dict[str, Samples]:
        """Calls `measure` with each contender and round, and sorts what it returns by key.

        Rounds are interleaved, so that a noisy minute hurts everyone. Each turn has a fresh server
        and the machine to itself, because some peers use the CPU while they are idle.
        `no_server` takes a turn too, under that name.
        """
        samples: dict[str, Samples] = {}

        def keep(name: str, figures: dict[str, float]) -> None:
            for key, value in figures.items():
                samples.setdefault(key, {}).setdefault(name, []).append(value)

        for round_number in range(1 if self.quick else rounds):
            for name in self.contenders:
                _show_progress(f"{work.app}, round {round_number + 1}: {name}")
                with _servers.start(name, work) as server:
                    keep(name, measure(server, round_number))
            if no_server:
                keep("no server", no_server())
        _show_progress("")
        return samples


@dataclass(frozen=True, kw_only=True)
class Figure:
    contenders: list[str]
    measure: Callable[[Run], None]  # Prints its own tables.
    # Fetches what these contenders need, while there is still a network.
    prepare: Callable[[list[str]], None] = lambda contenders: None


def _show_progress(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)
