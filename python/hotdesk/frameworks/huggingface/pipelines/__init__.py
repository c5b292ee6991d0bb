"""The default pipelines, for a model that has no handler."""

import importlib

from hotdesk import spec
from hotdesk.base.errors import UserError
from hotdesk.config import checks
from hotdesk.environments import sources
from hotdesk.frameworks.huggingface.common import _container, _routes
from hotdesk.frameworks.huggingface.common._model import Model
from hotdesk.frameworks.huggingface.pipelines import (
    _answers,
    _diffusion,
    _generation,
    _rewriting,
    _sentences,
    _serving,
    _sound,
    _stock,
)
from hotdesk.frameworks.huggingface.pipelines.task import Task
from hotdesk.spec.adapter import Lifecycle, Replica

_CLASS_OF_TASK: dict[str, type[Task]] = {
    "text-classification": _stock.Classification,
    "token-classification": _stock.TokenClassification,
    "fill-mask": _stock.FillMask,
    "feature-extraction": _stock.Features,
    "zero-shot-classification": _stock.ZeroShot,
    "table-question-answering": _stock.Table,
    "question-answering": _answers.QuestionAnswering,
    "text-generation": _generation.Generation,
    "text2text-generation": _rewriting.TextToText,
    "summarization": _rewriting.TextToText,
    "translation": _rewriting.TextToText,
    "sentence-embeddings": _sentences.Embedding,
    "sentence-similarity": _sentences.Embedding,
    "sentence-ranking": _sentences.Ranking,
    "image-classification": _stock.ImageClassification,
    "image-to-text": _rewriting.Captioning,
    "text-to-image": _diffusion.Diffusion,
    "automatic-speech-recognition": _sound.Transcription,
    "audio-classification": _sound.AudioClassification,
    "zero-shot-audio-classification": _sound.AudioClassification,
    "text-to-audio": _sound.Speech,
}
_UNSUPPORTED = "video-classification", "any-to-any"  # Tasks whose input must be a path or a URL.


class ModelCode:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._shared: Task | None = None
        with _container.naming_missing_packages():
            self._class = _class_for(model.task)
            importlib.import_module(self._class.library)
        self._rows_max = model.rows_max if self._class.can_batch(model) else 1

    def describe(self) -> spec.App:
        sources.include_folder(self._model.path)
        # Autoscale at one batch per replica, or one request for generation: sampling can't batch.
        target = 1 if self._model.task == "text-generation" else self._rows_max
        return _routes.describe(
            self._model.task,
            self._model.template(),
            route_prefix=self._model.route_prefix,
            # Admit two batches of requests, so that the batcher can pick rows of similar length.
            slots=1 if self._rows_max == 1 else 2 * self._rows_max,
            target_ongoing_requests=target,
            is_handler=False,
        )

    def construct(self, replica: Replica) -> Lifecycle:
        task = self._shared or self._load()
        return _serving.serve(task, name=self._model.task, rows_max=self._rows_max)

    def construct_once(self, stand_in: Replica) -> "ModelCode":
        self._shared = self._load()
        return self

    def _load(self) -> Task:
        with _container.naming_missing_packages():
            return self._class(self._model)


def _class_for(task: str) -> type[Task]:
    if found := _CLASS_OF_TASK.get("translation" if task.startswith("translation_") else task):
        return found
    from transformers.pipelines import get_supported_tasks

    others = [name for name in get_supported_tasks() if name not in _UNSUPPORTED]
    if task in others:
        return _stock.Vision
    raise UserError(
        f"there is no default pipeline for the task {task!r}. Name another, or write a handler.py. "
        f"{checks.suggest(task, sorted({*_CLASS_OF_TASK, *others}))}"
    )
