"""Summaries, translations and captions, for which transformers 5 has no pipelines."""

import re
from typing import Any

from hotdesk.frameworks.huggingface.common._codec import BadRequest
from hotdesk.frameworks.huggingface.common._model import Model
from hotdesk.frameworks.huggingface.pipelines import _decoding, _files, _limits, task
from hotdesk.frameworks.huggingface.pipelines.task import Call, Parameters, Task, Work

_POSITIONS_MAX = 2048  # The output length, if neither the request nor the model sets one.
_KEYS = {"summarization": "summary_text", "translation": "translation_text"}


class TextToText(Task):
    generates = True

    def __init__(self, model: Model) -> None:
        self.network, self.tokenizer = task.load_pretrained("AutoModelForSeq2SeqLM", model)
        _limits.limit_tokens(self.network, self.tokenizer)
        self._unprinted = _decoding.unprinted_ids(self.tokenizer)
        self._task = model.task
        self._key = _KEYS.get(model.task.partition("_")[0], "generated_text")

    def plan(self, call: Call) -> Work:
        parameters = _decoding.flatten(call.parameters)
        parameters = {**self._settings_for_task(parameters), **parameters}
        return Work(
            rows=task.texts_of(call.inputs),
            parameters=parameters,
            finish=lambda results: [record for result in results for record in result],
            is_alone=not _decoding.can_batch(self.network, parameters, self._unprinted),
        )

    def run(self, rows: list[Any], parameters: Parameters) -> list[Any]:
        with _decoding.seeded(parameters) as rest:
            settings = dict(rest)
            prefix = settings.pop("prefix", getattr(self.network.config, "prefix", None)) or ""
            cleans_spaces = bool(settings.pop("clean_up_tokenization_spaces", False))
            truncation = settings.pop("truncation", False)
            self._choose_languages(settings)
            inputs = self.tokenizer(
                [prefix + row for row in rows],
                padding=True,
                truncation=truncation,
                return_token_type_ids=False,
                return_tensors="pt",
            )
            tokens = _generate(self.network, inputs, settings)
        texts = self.tokenizer.batch_decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=cleans_spaces
        )
        return _by_row(texts, len(rows), self._key)

    def _settings_for_task(self, parameters: Parameters) -> Parameters:
        """Returns the prefix and the settings that a model such as T5 keeps for each task."""
        by_task: dict[str, Parameters] = (
            getattr(self.network.config, "task_specific_params", None) or {}
        )
        name = self._task
        pairs = [key for key in by_task if key.startswith("translation_")]
        if name.startswith("translation") and pairs:
            source, _, target = name.removeprefix("translation").lstrip("_").partition("_to_")
            source = parameters.pop("src_lang", source or "*")
            target = parameters.pop("tgt_lang", target or "*")
            wanted = re.escape(f"translation_{source}_to_{target}").replace(r"\*", ".*")
            name = next((pair for pair in pairs if re.fullmatch(wanted, pair)), "")
            if not name:
                raise BadRequest(f"this model has only {', '.join(pairs)}")
        settings = dict(by_task.get(name, {}))
        if "max_new_tokens" in parameters:
            settings.pop("max_length", None)
        return settings

    def _choose_languages(self, settings: Parameters) -> None:
        """Applies src_lang and tgt_lang to a multilingual model, such as NLLB, M2M100 or mBART."""
        source, target = settings.pop("src_lang", None), settings.pop("tgt_lang", None)
        if not hasattr(self.tokenizer, "src_lang"):
            return
        if not (source and target):
            raise BadRequest("this model has many languages. Set src_lang and tgt_lang")
        find = getattr(self.tokenizer, "get_lang_id", self.tokenizer.convert_tokens_to_ids)
        for language in source, target:
            if find(language) == self.tokenizer.unk_token_id:
                raise BadRequest(f"this model has no language {language!r}. Its card has the codes")
        self.tokenizer.src_lang = source
        settings["forced_bos_token_id"] = find(target)


class Captioning(Task):
    generates = takes_media = True

    def __init__(self, model: Model) -> None:
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        self.network, self.tokenizer = task.load_pretrained("AutoModelForImageTextToText", model)
        self._unprinted = _decoding.unprinted_ids(self.tokenizer)
        options = task.loading_options(model)
        self._processor: Any = AutoImageProcessor.from_pretrained(model.path, **options)

    def plan(self, call: Call) -> Work:
        parameters = _decoding.flatten(call.parameters)
        batches = _decoding.can_batch(self.network, parameters, self._unprinted, has_prompts=False)
        return Work.of_each(_files.image(call.inputs), parameters, is_alone=not batches)

    def run(self, rows: list[Any], parameters: Parameters) -> list[Any]:
        inputs = self._processor(images=rows, return_tensors="pt").to(self.network.dtype)
        with _decoding.seeded(parameters) as rest:
            tokens = _generate(self.network, inputs, rest)
        texts = self.tokenizer.batch_decode(tokens, skip_special_tokens=True)
        return _by_row(texts, len(rows), "generated_text")


def _generate(model: Any, inputs: Any, settings: Parameters) -> Any:
    lengths = {"max_length", "max_new_tokens"}
    if not lengths & {*settings, *model.generation_config.to_diff_dict()}:
        # transformers would stop after 20 tokens. Go on to the model's last position instead.
        decoder = model.config.get_text_config(decoder=True)
        names = "max_position_embeddings", "max_decoder_position_embeddings"
        positions = min(getattr(decoder, name, None) or _POSITIONS_MAX for name in names)
        settings = {**settings, "max_new_tokens": min(positions, _POSITIONS_MAX) - 1}
    return model.generate(**inputs.to(model.device), **settings)


def _by_row(texts: list[str], row_count: int, key: str) -> list[Any]:
    """Groups texts by row. A row has several if `num_return_sequences` asked for them."""
    each = len(texts) // row_count
    return [[{key: text} for text in texts[at : at + each]] for at in range(0, len(texts), each)]
