"""The default pipelines, for a model that has no handler."""

from hotdesk import spec
from hotdesk.environments import sources
from hotdesk.frameworks.huggingface.common import _container, _routes
from hotdesk.frameworks.huggingface.common._model import Model
from hotdesk.frameworks.huggingface.pipelines import _choice, _serving
from hotdesk.frameworks.huggingface.pipelines.task import Task
from hotdesk.spec.adapter import Lifecycle, Replica

__all__ = ["ModelCode"]


class ModelCode:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._shared: Task | None = None
        with _container.naming_missing_packages():
            self._class = _choice.choose(model.task)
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
