"""Limits on what a request may ask. transformers trusts its caller, and we cannot trust ours."""

import contextlib
from typing import Any

from hotdesk.frameworks.huggingface.common._codec import BadRequest

ROWS_MAX = 4096  # The most inputs in one request.
CHARACTERS_MAX = 250_000  # The most characters in one input.
_TOKENS_MIN = 2048  # The token limit of a model whose config sets a lower one, or none.
_UNSET = 10**9  # A tokenizer with no limit reports a number above this.

# Refused parameters: they make transformers run code or a template, start processes or open a file.
_FORBIDDEN = {
    *("custom_generate", "trust_remote_code", "assistant_model", "chat_template", "num_workers"),
    *("compile_config", "cache_implementation", "generation_config", "streamer", "tokenizer"),
    "voice_preset",
}
_FILE_KEYS = {"input", "image", "image_url", "url", "path", "base64", "audio", "video"}
# Upper limits for parameters that decide how much is allocated, however small the input is.
_MAXIMA = {
    **dict.fromkeys(("num_beams", "num_return_sequences"), 64),
    **dict.fromkeys(("max_new_tokens", "max_length", "pad_to_multiple_of"), 32_768),
    **dict.fromkeys(("height", "width"), 4096),
    "num_inference_steps": 1000,
    "batch_size": 64,
}


def names_file(key: str) -> bool:
    """Whether transformers would open a string that it found under this key."""
    return key.removesuffix("s") in _FILE_KEYS


def check(value: Any, key: str = "", *, may_name_files: bool = False) -> None:
    """Raises BadRequest for a forbidden or oversized keyword argument, at any depth."""
    if key in _FORBIDDEN:
        raise BadRequest(f"a request may not set {key}. Write a handler.py if you need it")
    if isinstance(value, dict):
        for name, item in value.items():
            check(item, name, may_name_files=may_name_files)
    elif isinstance(value, list):
        for item in value:
            check(item, key, may_name_files=may_name_files)
    elif isinstance(value, str) and names_file(key) and not may_name_files:
        raise BadRequest(f'{key} belongs in "inputs". URLs and paths are not opened')
    elif isinstance(value, int | float) and value > _MAXIMA.get(key, value):
        raise BadRequest(f"{key} is {value}, and may be at most {_MAXIMA[key]}")


def limit_tokens(network: Any, tokenizer: Any) -> None:
    """Refuses long texts. A model with relative positions takes any length, in O(n²) memory."""
    named = getattr(network.config, "max_position_embeddings", None), tokenizer.model_max_length
    most = max(_TOKENS_MIN, *(count if count and count < _UNSET else 0 for count in named))

    def check_length(_module: Any, arguments: tuple[Any, ...]) -> None:
        if arguments and (count := arguments[0].shape[-1]) > most:
            raise BadRequest(
                f"a text has {count} tokens, and may have at most {most}. "
                'Shorten it, or send "truncation": true in "parameters"'
            )

    reader = network.get_encoder() if network.config.is_encoder_decoder else network
    with contextlib.suppress(AttributeError, NotImplementedError):  # The model takes no tokens.
        reader.get_input_embeddings().register_forward_pre_hook(check_length)
