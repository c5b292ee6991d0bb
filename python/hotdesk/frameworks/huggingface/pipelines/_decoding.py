"""The parameters of `generate`: how clients spell them, and which allow a batch."""

import contextlib
from collections.abc import Iterator
from typing import Any

from hotdesk.frameworks.huggingface._media import BadRequest
from hotdesk.frameworks.huggingface.pipelines.task import Parameters

_NESTED = "generation_parameters", "generate_parameters", "generate_kwargs"
_LIMITS = {"num_beams": 64, "num_return_sequences": 64}
# With these a decoder-only model would count, or be put off by, a neighbour's padding.
_SEE_PADDING = {
    "repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "num_beams": 1,
    "stop_strings": None,
    "max_time": None,
}


def take_nested(parameters: Parameters) -> Parameters:
    """Removes the objects that hold them, and returns their contents."""
    found: Parameters = {}
    for key in _NESTED:
        nested = parameters.pop(key, None) or {}
        if not isinstance(nested, dict):
            raise BadRequest(f'"{key}" must be an object, as in {{"max_new_tokens": 20}}')
        found.update(nested)
    for key, most in _LIMITS.items():
        value = found.get(key, parameters.get(key))
        if isinstance(value, int | float) and value > most:
            raise BadRequest(f"{key} is {value}, and may be at most {most}")
    return found


def flatten(parameters: Parameters) -> Parameters:
    nested = take_nested(parameters)
    return {key: value for key, value in {**parameters, **nested}.items() if value is not None}


def setting(model: Any, parameters: Parameters, name: str) -> Any:
    return parameters.get(name, getattr(model.generation_config, name, None))


def is_repeatable(model: Any, parameters: Parameters) -> bool:
    """Sampling draws other numbers in a batch, and half precision rounds to other tokens."""
    return model.dtype.itemsize >= 4 and not (
        setting(model, parameters, "do_sample") or setting(model, parameters, "max_time")
    )


def can_pad_prompt(model: Any, parameters: Parameters) -> bool:
    counts_prompt = "max_length" in parameters or not setting(model, parameters, "max_new_tokens")
    return not counts_prompt and all(
        setting(model, parameters, name) in (None, plain) for name, plain in _SEE_PADDING.items()
    )


@contextlib.contextmanager
def seeded(parameters: Parameters) -> Iterator[Parameters]:
    """Yields the other parameters. A request's seed must not decide the next request's draws."""
    import torch

    if (seed := parameters.get("seed")) is None:
        yield parameters
        return
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        yield {key: value for key, value in parameters.items() if key != "seed"}
