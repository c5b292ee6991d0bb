"""Saves the random generators that a request has seeded, while other requests run."""

import contextlib
import functools
import random
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from hotdesk.base.import_hooks import after_import, replacing

_Stream = tuple[Callable[[], Any], Callable[[Any], object]]  # A state's getter and setter.


class _Thread(threading.local):
    seeded: set[_Stream] | None = None


_this_thread = _Thread()


def watch() -> None:
    _wrap(random, "seed", (random.getstate, random.setstate))
    after_import("numpy.random", lambda m: _wrap(m, "seed", (m.get_state, m.set_state)))
    after_import("torch", lambda m: _wrap(m, "manual_seed", _TORCH))
    # Wrap these too: a `manual_seed` imported before our wrapper still calls `manual_seed_all`.
    for name in "manual_seed_all", "manual_seed":
        after_import("torch.cuda", functools.partial(_wrap, name=name, stream=_TORCH))


def _wrap(module: Any, name: str, stream: _Stream) -> None:
    original = getattr(module, name)

    @replacing(module, name)
    def seed(*args: Any, **kwargs: Any) -> Any:
        if _this_thread.seeded is not None:
            _this_thread.seeded.add(stream)
        return original(*args, **kwargs)


def _read_torch() -> tuple[Any, Any]:
    torch = sys.modules["torch"]
    on_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return torch.get_rng_state(), on_gpus


def _write_torch(states: tuple[Any, Any]) -> None:
    sys.modules["torch"].set_rng_state(states[0])
    sys.modules["torch"].cuda.set_rng_state_all(states[1])


_TORCH: _Stream = _read_torch, _write_torch


def begin_request() -> None:
    _this_thread.seeded = set()


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    """Restores seeded generators after a wait. Restoring others would repeat their numbers."""
    saved = [(write, read()) for read, write in _this_thread.seeded or ()]
    try:
        yield
    finally:
        for write, state in saved:
            write(state)
