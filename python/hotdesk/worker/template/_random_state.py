"""The global random generators of Python, numpy and torch, which a fork would duplicate."""

import contextlib
import random
import sys
import weakref
from collections.abc import Iterator
from typing import Any

from hotdesk.base.import_hooks import after_import
from hotdesk.worker.template._intercepting import Interception


class Seeds:
    """Tracks which generators the user has seeded. Make one before the user's import."""

    def __init__(self) -> None:
        self._random_was_seeded = False
        self._random_state: Any = None
        self._torch_seed: int | None = None
        self._seed = random.seed
        random.seed = self._note_seed
        after_import("torch", self._note_torch_seed)
        self._unseeded: weakref.WeakSet[random.Random] = weakref.WeakSet()  # Such as sympy's.
        self._hooks = (
            Interception(random.Random, "seed", self._note_object),
            Interception(random.Random, "setstate", self._note_object),
        )

    def _note_object(self, original: Any, generator: Any, *args: Any, **kwargs: Any) -> None:
        original(generator, *args, **kwargs)
        with contextlib.suppress(TypeError):  # A subclass that cannot be hashed.
            if all(each is None for each in (*args, *kwargs.values())):
                self._unseeded.add(generator)
            else:
                self._unseeded.discard(generator)

    def _note_seed(self, a: Any = None, version: int = 2) -> None:
        self._random_was_seeded = a is not None
        self._seed(a, version)

    def _note_torch_seed(self, torch: Any) -> None:
        if hasattr(torch, "default_generator"):
            self._torch_seed = torch.default_generator.initial_seed()

    def before_forks(self) -> None:
        self._random_state = random.getstate() if self._random_was_seeded else None

    def after_fork(self) -> None:
        """Reseeds each generator that the user did not seed, as a fresh process would have it."""
        if self._random_state:
            random.setstate(self._random_state)  # Python has reseeded it.
        for each in list(self._unseeded):
            random.Random.seed(each)
        # numpy.random.seed() drops the sequence that the generator was born with, and so is no
        # way to reseed a fork that may be forked again.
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
        for hook in self._hooks:
            hook.end()


@contextlib.contextmanager
def watching(found: list[str]) -> Iterator[None]:
    """Adds to `found` if the block draws from a global generator or seeds one."""
    earlier, is_over = _states(), False

    def note_new(_: object) -> None:
        if not is_over:
            earlier.update(_states() | earlier)

    after_import("numpy.random", note_new)
    after_import("torch", note_new)
    yield
    is_over, now = True, _states()
    if any(now.get(name) != state for name, state in earlier.items()):
        found.append("used a global random generator")


def _states() -> dict[str, object]:
    """Returns the state of each global generator whose library has been imported."""
    found: dict[str, object] = {"random": random.getstate()}
    if get_state := getattr(sys.modules.get("numpy.random.mtrand"), "get_state", None):
        state = get_state(legacy=False)["state"]
        found["numpy"] = [
            each.tobytes() if hasattr(each, "tobytes") else each for each in state.values()
        ]
    if generator := getattr(sys.modules.get("torch"), "default_generator", None):
        found["torch"] = generator.get_state().tolist()
    return found
