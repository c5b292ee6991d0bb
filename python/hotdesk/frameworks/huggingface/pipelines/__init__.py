"""The default pipelines, for a model that has no handler."""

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

# The class that serves each task.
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


class ModelCode:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._shared: Task | None = None
        with _container.naming_missing_packages():
            self._class = _class_for(model.task)
            self._class.import_libraries()
        self._rows_max = model.rows_max if self._class.can_batch(model) else 1

    def describe(self) -> spec.App:
        sources.include_folder(self._model.path)
        # Text generation mostly samples, and then each request has the replica to itself.
        target = 1 if self._model.task == "text-generation" else self._rows_max
        return _routes.describe(
            self._model.task,
            self._model.template(),
            route_prefix=self._model.route_prefix,
            slots=_serving.slots_for(self._rows_max),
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
