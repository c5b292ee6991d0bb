"""The parameters of `generate`: how clients spell them, and which allow a batch."""

import contextlib
from collections.abc import Iterator
from typing import Any

from hotdesk.frameworks.huggingface.common._media import BadRequest
from hotdesk.frameworks.huggingface.pipelines.task import Parameters
from hotdesk.worker.batching import rules

_NESTED = "generation_parameters", "generate_parameters", "generate_kwargs"
# A pipeline's own, which `generate` never sees, and which treat each row by itself.
_AROUND_GENERATE = {
    *("seed", "prefix", "truncation", "clean_up_tokenization_spaces", "src_lang", "tgt_lang"),
    *("return_full_text", "add_special_tokens"),
}


def take_nested(parameters: Parameters) -> Parameters:
    """Removes the objects that hold them, and returns their contents."""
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


def rounds_finely(model: Any) -> bool:
    """In half precision, or quantized, a batch rounds to other tokens."""
    return model.dtype.itemsize >= 4 and not getattr(model, "hf_quantizer", None)


def unprinted_ids(tokenizer: Any) -> set[int]:
    added = getattr(tokenizer, "added_tokens_decoder", {})
    return {*tokenizer.all_special_ids, *(id for id, token in added.items() if token.special)}


def can_share(
    model: Any, parameters: Parameters, unprinted: set[int], *, has_prompts: bool = True
) -> bool:
    given = {key: value for key, value in parameters.items() if key not in _AROUND_GENERATE}
    try:
        settings = rules.safe_settings(given, model.generation_config)
    except rules.Unsafe:
        return False
    # A row that ends early is filled with one of these, which must not show in its text.
    fillers = [settings.get(name, []) for name in ("pad_token_id", "eos_token_id")]
    for ids in fillers:
        if not all(
            type(x) is int and x in unprinted for x in (ids if type(ids) is list else [ids])
        ):
            return False
    may_pad = rules.allow_padding(settings, model)
    may_pad = may_pad and not rules.scales_by_longest_row(model)
    return rounds_finely(model) and (may_pad or not has_prompts)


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
