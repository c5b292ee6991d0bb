"""What a transformers model may do in a batch without changing an answer.

`hf:MODEL` and `--auto-batch` share these rules. Only what is listed as safe is allowed.
"""

from collections.abc import Mapping
from typing import Any

# Generation options that treat each row by itself.
_SAFE = {
    *("max_new_tokens", "min_new_tokens", "use_cache", "num_return_sequences"),
    *("renormalize_logits", "remove_invalid_values", "suppress_tokens", "begin_suppress_tokens"),
    *("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id", "early_stopping"),
    "length_penalty",
}
# Options that count or read the prompt, and so its padding, in a decoder-only model.
_SAFE_UNPADDED = {
    *("max_length", "min_length", "num_beams", "repetition_penalty", "no_repeat_ngram_size"),
    *("bad_words_ids", "sequence_bias", "forced_bos_token_id", "forced_eos_token_id"),
    *("exponential_decay_length_penalty", "encoder_no_repeat_ngram_size"),
    "encoder_repetition_penalty",
}
# Options that do nothing without sampling or an assistant, which are refused.
_INERT = {
    *("temperature", "top_k", "top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff"),
    *("eta_cutoff", "transformers_version", "num_assistant_tokens"),
    *("num_assistant_tokens_schedule", "assistant_confidence_threshold", "assistant_lookbehind"),
    "target_lookbehind",
}
_NEUTRAL_AT_ONE = {
    *("num_beams", "num_beam_groups", "repetition_penalty", "encoder_repetition_penalty"),
    "guidance_scale",
}

# These libraries' models have no code for particular inputs, and no side effects if run twice.
_LIBRARIES = "torch", "transformers", "sentence_transformers", "timm", "peft"
_OWN_HOOKS = "transformers.", "torch.", "hotdesk."


class Unsafe(Exception):
    """Batching could change an answer. The message completes "calls run alone, because ..."."""


def is_library_class(cls: type) -> bool:
    return cls.__module__.partition(".")[0] in _LIBRARIES


def find_fault(model: Any) -> str | None:
    """Returns why a torch module cannot be batched, to complete "calls run alone, because ..."."""
    for module in model.modules():
        if not is_library_class(type(module)):
            return f"{type(module).__name__} is custom code, which may treat a batch differently"
        if "forward" in vars(module) and "_hf_hook" not in vars(module):  # Allow accelerate's.
            return f"the forward() of its {type(module).__name__} has been replaced"
        if module.training:
            return "it is in training mode, where dropout is random. Call its eval()"
        if vars(module).get("hf_quantizer") or "quantized" in type(module).__module__:
            return "it is quantized, and a batch would round differently"
        if vars(module).get("attention_type") == "block_sparse":
            return "its sparse attention depends on the length of the batch"
        hooks = *module._forward_hooks.values(), *module._forward_pre_hooks.values()
        if not all(getattr(hook, "__module__", "").startswith(_OWN_HOOKS) for hook in hooks):
            return "it has forward hooks, which would see the whole batch"
    return None


def safe_settings(given: Mapping[str, Any], *configs: Any) -> dict[str, Any]:
    """Returns the effective options of `generate`: `configs` in order, and then `given`."""
    everything: dict[str, Any] = {}
    for config in filter(None, configs):
        everything.update((k, v) for k, v in vars(config).items() if v is not None)
    settings = {k: v for k, v in {**everything, **given}.items() if _has_effect(k, v)}

    if "do_sample" in settings:
        raise Unsafe("they sample, and a batch would draw other random numbers")
    for name, value in settings.items():
        if not (name in _SAFE or name in _SAFE_UNPADDED) or not _is_plain(value):
            raise Unsafe(f"they use {name}, which is not known to be safe in a batch")
    return settings


def allow_padding(settings: Mapping[str, Any], model: Any) -> bool:
    """Whether a prompt may be padded, with these `safe_settings`."""
    if model.config.is_encoder_decoder:
        return "encoder_repetition_penalty" not in settings
    return "max_new_tokens" in settings and not settings.keys() & _SAFE_UNPADDED - {"max_length"}


def scales_by_longest_row(model: Any) -> bool:
    config = getattr(model.config, "text_config", None) or model.config
    rope = str(getattr(config, "rope_scaling", None))
    return "dynamic" in rope or "longrope" in rope


def _has_effect(name: str, value: Any) -> bool:
    if value is None or name in _INERT or name.startswith("_"):
        return False
    if name in _SAFE or name.endswith("_id") or not _is_plain(value):
        return not (isinstance(value, list | dict) and not value)
    return value != 1 if name in _NEUTRAL_AT_ONE else bool(value)


def _is_plain(value: Any) -> bool:
    """Whether the value's `repr` identifies it."""
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return type(value) in (bool, int, float, str)
