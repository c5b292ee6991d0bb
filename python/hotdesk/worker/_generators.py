"""The global random generators of Python, numpy and torch, which a fork would duplicate."""

import random
import sys
from typing import Any

from hotdesk.worker.import_hooks import after_import


class Seeds:
    """Knows which of them the user has seeded. Make one before the user's import."""

    def __init__(self) -> None:
        self._random_was_seeded = False
        self._random_state: Any = None
        self._torch_seed: int | None = None
        self._seed = random.seed
        random.seed = self._note_seed
        after_import("torch", self._note_torch_seed)

    def _note_seed(self, a: Any = None, version: int = 2) -> None:
        self._random_was_seeded = a is not None
        self._seed(a, version)

    def _note_torch_seed(self, torch: Any) -> None:
        if hasattr(torch, "default_generator"):
            self._torch_seed = torch.default_generator.initial_seed()

    def before_forks(self) -> None:
        self._random_state = random.getstate() if self._random_was_seeded else None

    def after_fork(self) -> None:
        """In the copy. Each ends up as in a fresh process: seeded only if the user did so."""
        if self._random_state:
            random.setstate(self._random_state)  # Python has reseeded it.
        # numpy.random.seed() drops the sequence that the generator was born with, and so is no
        # way to reseed a copy that may be copied again.
        legacy = sys.modules.get("numpy.random.mtrand")
        if legacy and getattr(getattr(legacy._rand, "_bit_generator", None), "_seed_seq", None):
            legacy.set_state(
                legacy.RandomState(type(legacy._rand._bit_generator)()).get_state(False)
            )
        if self._torch_seed is not None:
            generator = sys.modules["torch"].default_generator
            if generator.initial_seed() == self._torch_seed:
                self._torch_seed = generator.seed()

    def stop_watching(self) -> None:
        if random.seed == self._note_seed:
            random.seed = self._seed


def states() -> dict[str, object]:
    """Of those that have been imported."""
    found: dict[str, object] = {"random": random.getstate()}
    if get_state := getattr(sys.modules.get("numpy.random.mtrand"), "get_state", None):
        state = get_state(legacy=False)["state"]
        found["numpy"] = [
            each.tobytes() if hasattr(each, "tobytes") else each for each in state.values()
        ]
    if generator := getattr(sys.modules.get("torch"), "default_generator", None):
        found["torch"] = generator.get_state().tolist()
    return found


def were_used(earlier: dict[str, object]) -> bool:
    now = states()
    return any(now.get(name) != state for name, state in earlier.items())
