"""Finds the task and the settings of a model that has no handler, without loading it."""

import json
import os
import re
from dataclasses import asdict, dataclass
from typing import Any

from hotdesk import spec
from hotdesk.base import files
from hotdesk.base.errors import UserError

_ROWS_MAX = 1024
_TRUE = "1", "true", "yes", "on", "y", "t"
_DTYPES = "auto", "float32", "float16", "bfloat16"

_ALIASES = {
    "conversational": "text-generation",
    "sentiment-analysis": "text-classification",
    "ner": "token-classification",
    "text-to-speech": "text-to-audio",
    "text-ranking": "sentence-ranking",
}
# Tasks that older model cards list only as tags, and that the model's class does not reveal.
_TASKS_IN_TAGS = "translation", "summarization", "zero-shot-classification"
# Patterns for the name of the model's class. The first match wins.
_TASKS_BY_CLASS = {
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
    "ForQuestionAnswering": "question-answering",
    "ForMaskedLM": "fill-mask",
    "ForCausalLM|LMHeadModel": "text-generation",
    "ForImageClassification": "image-classification",
    "ForObjectDetection": "object-detection",
    "ForSemanticSegmentation": "image-segmentation",
    "ForAudioClassification": "audio-classification",
    "ForCTC|^Whisper": "automatic-speech-recognition",
    "^VisionEncoderDecoder|^BlipForConditional": "image-to-text",
    "^Marian": "translation",
    "ForConditionalGeneration": "text2text-generation",
    "Model$": "feature-extraction",
}


@dataclass(frozen=True, kw_only=True)
class Model:
    """A model and its settings. The reader process passes it on in `spec.Template.code`."""

    path: str  # Absolute.
    task: str
    dtype: str | None
    rows_max: int
    route_prefix: str

    def template(self) -> spec.Template:
        return spec.Template(
            framework="huggingface",
            code=asdict(self),
            module="transformers.pipelines",
            # A tokenizer's own threads would compete with the model's, and cannot be forked.
            env={"TOKENIZERS_PARALLELISM": "false"},
        )


def trusts_remote_code() -> bool:
    return os.environ.get("HF_TRUST_REMOTE_CODE", "").lower() in _TRUE


def is_in(folder: str) -> bool:
    names = "config.json", "modules.json", "model_index.json", "adapter_config.json"
    return any(os.path.isfile(os.path.join(folder, name)) for name in names)


def describe(folder: str, arguments: dict[str, Any], *, route_prefix: str) -> Model:
    known = "task", "revision", "dtype", "max_batch_size"
    for key in arguments.keys() - known:
        raise UserError(f"a model has no setting {key!r}. It has {', '.join(known)}")
    if "revision" in arguments:
        raise UserError(
            f"{folder} is a folder, which has no revisions. Name the model on the Hub, or leave "
            "revision out"
        )
    if (dtype := arguments.get("dtype")) not in (None, *_DTYPES):
        raise UserError(f"dtype is {dtype!r}. It must be one of {', '.join(_DTYPES)}")
    rows_max = str(arguments.get("max_batch_size", 32))
    if not (re.fullmatch("[0-9]{1,4}", rows_max) and 1 <= int(rows_max) <= _ROWS_MAX):
        raise UserError(f"max_batch_size is {rows_max!r}. It must be from 1 to {_ROWS_MAX}")

    task = str(arguments.get("task") or os.environ.get("HF_TASK") or _guess_task(folder))
    return Model(
        path=folder,
        task=_ALIASES.get(task, task),
        dtype=dtype,
        rows_max=int(rows_max),
        route_prefix=route_prefix,
    )


def _guess_task(folder: str) -> str:
    task, classes = _task_on_card(folder), _classes(folder)

    if _read(folder, "modules.json") and task in (None, "feature-extraction"):
        is_cross_encoder = any(name.endswith("ForSequenceClassification") for name in classes)
        return "sentence-ranking" if is_cross_encoder else "sentence-embeddings"
    if task:
        return task
    if _read(folder, "model_index.json"):
        return "text-to-image"
    for pattern, task in _TASKS_BY_CLASS.items():
        if any(re.search(pattern, name) for name in classes):
            is_of_images = "image_processor" in _read(folder, "preprocessor_config.json")
            return f"image-{task}" if is_of_images and task == "feature-extraction" else task
    raise UserError(
        f"neither README.md nor config.json in {folder} says what the model is for. "
        "Name its task, as in task=text-classification"
    )


def _task_on_card(folder: str) -> str | None:
    card = re.match(r"\s*---(.*?)^---", _read(folder, "README.md"), re.DOTALL | re.MULTILINE)
    header = card[1] if card else ""
    if tag := re.search(r"""^pipeline_tag:\s*["']?([\w-]+)""", header, re.MULTILINE):
        return tag[1]
    listed = re.findall(r"^\s*- ([\w-]+)\s*$", header, re.MULTILINE)
    return next((task for task in _TASKS_IN_TAGS if task in listed), None)


def _classes(folder: str) -> list[str]:
    try:
        config = json.loads(_read(folder, "config.json") or "{}")
        return [str(name) for name in config.get("architectures") or []]
    except (ValueError, AttributeError, TypeError, RecursionError) as error:
        raise UserError(
            f"{folder}/config.json is not a model's config: {error}. Save the model again"
        ) from None


def _read(folder: str, name: str) -> str:
    return files.read_text(os.path.join(folder, name))
