"""Which class serves each task."""

from hotdesk.base.errors import UserError
from hotdesk.config import checks
from hotdesk.frameworks.huggingface.pipelines import (
    _answers,
    _diffusion,
    _generation,
    _rewriting,
    _sentences,
    _sound,
    _stock,
)
from hotdesk.frameworks.huggingface.pipelines.task import Task

_CLASSES: dict[str, type[Task]] = {
    "text-classification": _stock.Classification,
    "token-classification": _stock.Entities,
    "fill-mask": _stock.Masks,
    "feature-extraction": _stock.Features,
    "zero-shot-classification": _stock.ZeroShot,
    "table-question-answering": _stock.Table,
    "question-answering": _answers.Answering,
    "text-generation": _generation.Generation,
    "text2text-generation": _rewriting.Rewriting,
    "summarization": _rewriting.Rewriting,
    "translation": _rewriting.Rewriting,
    "sentence-embeddings": _sentences.Embedding,
    "sentence-similarity": _sentences.Embedding,
    "sentence-ranking": _sentences.Ranking,
    "image-classification": _stock.ImageClassification,
    "image-to-text": _rewriting.Captioning,
    "text-to-image": _diffusion.Diffusion,
    "automatic-speech-recognition": _sound.Transcription,
    "audio-classification": _sound.Listening,
    "zero-shot-audio-classification": _sound.Listening,
    "text-to-audio": _sound.Speech,
}
_CANNOT_BE_SENT = "video-classification", "any-to-any"  # Their pipelines want a path or a URL.


def choose(task: str) -> type[Task]:
    if found := _CLASSES.get("translation" if task.startswith("translation_") else task):
        return found
    from transformers.pipelines import get_supported_tasks

    others = [name for name in get_supported_tasks() if name not in _CANNOT_BE_SENT]
    if task in others:
        return _stock.Vision
    raise UserError(
        f"there is no default pipeline for the task {task!r}. Name another, or write a handler.py. "
        f"{checks.suggest(task, sorted({*_CLASSES, *others}))}"
    )
