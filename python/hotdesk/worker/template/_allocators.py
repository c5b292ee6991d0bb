"""Keeps libraries from taking most of a GPU at their first use of it, which would end sharing."""

import os

_GROW_ON_DEMAND = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # JAX
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",  # TensorFlow
}


def grow_on_demand() -> None:
    """Sets defaults that the environment may override. Call it before the user's import."""
    for name, value in _GROW_ON_DEMAND.items():
        os.environ.setdefault(name, value)
