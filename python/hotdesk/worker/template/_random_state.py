"""The global random generators of Python, numpy and torch, which a fork would duplicate."""

import contextlib
import random
import sys
import weakref
from typing import Any

from hotdesk.base.import_hooks import after_import
from hotdesk.worker.template._intercepting import Interception


class Seeds:
    """Tracks which generators the user has seeded. Make one before the user's import."""

    def __init__(self) -> None:
        self._random_was_seeded = False
        self._random_state: Any = None
        self._torch_seed: int | None = None
        after_import("torch", self._on_torch_imported)
        self._unseeded: weakref.WeakSet[random.Random] = weakref.WeakSet()  # Such as sympy's.
        self._hooks = (
            Interception(random, "seed", self._on_seeded),
            Interception(random.Random, "seed", self._on_generator_seeded),
            Interception(random.Random, "setstate", self._on_generator_seeded),
        )

    def _on_generator_seeded(
        self, original: Any, generator: Any, *args: Any, **kwargs: Any
    ) -> None:
        original(generator, *args, **kwargs)
        with contextlib.suppress(TypeError):  # A subclass that cannot be hashed.
            if all(each is None for each in (*args, *kwargs.values())):
                self._unseeded.add(generator)
            else:
                self._unseeded.discard(generator)

    def _on_seeded(self, original: Any, a: Any = None, version: int = 2) -> None:
        self._random_was_seeded = a is not None
        original(a, version)

    def _on_torch_imported(self, torch: Any) -> None:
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
        # numpy's generator has a `_seed_seq` until it is seeded. numpy.random.seed() would drop
        # that, and a fork of this fork would then take it for the user's seed.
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
        for hook in self._hooks:
            hook.end()
