"""Keeps libraries from taking most of a GPU at their first use of it, which would end sharing."""

import os

_GROW_ON_DEMAND = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # JAX
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",  # TensorFlow
}


def grow_on_demand() -> None:
    """Before the user's import. What the server's or the app's environment says still stands."""
    for name, value in _GROW_ON_DEMAND.items():
        os.environ.setdefault(name, value)
