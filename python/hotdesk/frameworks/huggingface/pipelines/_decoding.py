"""Collects a request's parameters for `generate`, and decides whether they allow a batch."""

import contextlib
from collections.abc import Iterator
from typing import Any

from hotdesk.frameworks.huggingface.common._codec import BadRequest
from hotdesk.frameworks.huggingface.pipelines.task import Parameters
from hotdesk.worker.batching import rules

_NESTED = "generation_parameters", "generate_parameters", "generate_kwargs"
# Parameters that the pipeline handles row by row, and does not pass to `generate`.
_PIPELINE_PARAMETERS = {
    *("seed", "prefix", "truncation", "clean_up_tokenization_spaces", "src_lang", "tgt_lang"),
    *("return_full_text", "add_special_tokens"),
}


def take_nested(parameters: Parameters) -> Parameters:
    """Removes the nested objects of generation parameters, and returns their contents merged."""
    found: Parameters = {}
    for key in _NESTED:
        nested = parameters.pop(key, None) or {}
        if not isinstance(nested, dict):
            raise BadRequest(f'"{key}" must be an object, as in {{"max_new_tokens": 20}}')
        found.update(nested)
    return found


def flatten(parameters: Parameters) -> Parameters:
    nested = take_nested(parameters)
    return {key: value for key, value in {**parameters, **nested}.items() if value is not None}


def has_full_precision(model: Any) -> bool:
    """Whether the model is unquantized float32 or wider. If not, batching changes its tokens."""
    return model.dtype.itemsize >= 4 and not getattr(model, "hf_quantizer", None)


def unprinted_ids(tokenizer: Any) -> set[int]:
    added = getattr(tokenizer, "added_tokens_decoder", {})
    return {*tokenizer.all_special_ids, *(id for id, token in added.items() if token.special)}


def can_batch(
    model: Any, parameters: Parameters, unprinted: set[int], *, has_prompts: bool = True
) -> bool:
    given = {key: value for key, value in parameters.items() if key not in _PIPELINE_PARAMETERS}
    try:
        settings = rules.safe_settings(given, model.generation_config)
    except rules.Unsafe:
        return False
    # `generate` pads finished rows with the pad or EOS token. Batch only if decoding drops both.
    for name in "pad_token_id", "eos_token_id":
        ids = given_ids if type(given_ids := settings.get(name, [])) is list else [given_ids]
        if not all(type(each) is int and each in unprinted for each in ids):
            return False
    may_pad = rules.allow_padding(settings, model)
    may_pad = may_pad and not rules.scales_by_longest_row(model)
    return has_full_precision(model) and (may_pad or not has_prompts)


@contextlib.contextmanager
def seeded(parameters: Parameters) -> Iterator[Parameters]:
    """Seeds torch for one request only, and yields the parameters without `seed`."""
    import torch

    if (seed := parameters.get("seed")) is None:
        yield parameters
        return
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        yield {key: value for key, value in parameters.items() if key != "seed"}
