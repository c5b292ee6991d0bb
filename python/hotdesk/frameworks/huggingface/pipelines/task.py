"""The interface between a default pipeline and the code that batches it.

A request becomes `Work`: rows, the parameters that they share, and a function that makes the reply
from their results. Rows of different requests may run as one batch if their parameters are equal.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hotdesk.frameworks.huggingface.common._codec import BadRequest
from hotdesk.frameworks.huggingface.common._model import Model, trusts_remote_code

Parameters = dict[str, Any]


@dataclass(frozen=True)
class Call:
    """A decoded request."""

    inputs: Any
    parameters: Parameters
    options: dict[str, Any]  # The whole body, since some clients put parameters beside `inputs`.
    # Whether Hugging Face's InferenceClient sent it. That expects other reply shapes in some tasks.
    is_from_client: bool


@dataclass(frozen=True, kw_only=True)
class Work:
    rows: list[Any]
    parameters: Parameters
    finish: Callable[[list[Any]], object] = lambda results: results[0]
    is_alone: bool = False  # Whether each row runs alone, as batching could change its result.
    is_stream: bool = False

    @staticmethod
    def of_each(inputs: Any, parameters: Parameters, *, is_alone: bool = False) -> "Work":
        """Makes one row per input. The reply is a list only if `inputs` is a list."""
        if isinstance(inputs, list):
            return Work(rows=inputs, parameters=parameters, finish=list, is_alone=is_alone)
        return Work(rows=[inputs], parameters=parameters, is_alone=is_alone)


class Task:
    """Loads and runs one kind of model. `run` and `stream` are called on the model's thread."""

    library = "transformers.pipelines"  # Imported in the template, so that replicas share it.
    is_batchable = True
    network: Any  # The torch module.
    tokenizer: Any  # Needed only by a task that batches texts.
    generates = False  # Whether its batches go through the model's `generate`.
    takes_media = False  # Whether `plan` decodes images or audio, and so must run off the loop.

    def __init__(self, model: Model) -> None:
        raise NotImplementedError

    @classmethod
    def can_batch(cls, model: Model) -> bool:
        return cls.is_batchable

    def plan(self, call: Call) -> Work:
        """Splits a request into rows, or raises BadRequest."""
        raise NotImplementedError

    def run(self, rows: list[Any], parameters: Parameters) -> list[Any]:
        raise NotImplementedError

    def run_alone(self, row: Any, parameters: Parameters) -> Any:
        """Runs one row with no padding. The parameters are copied, as pipelines change them."""
        return self.run([row], copy.deepcopy(parameters))[0]

    def models(self) -> list[Any]:
        """Returns the pretrained models in `network`, the outermost first."""
        from transformers import PreTrainedModel

        return [each for each in self.network.modules() if isinstance(each, PreTrainedModel)]

    def stream(self, row: Any, parameters: Parameters, emit: Callable[[object], None]) -> None:
        raise NotImplementedError


def device() -> str:
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def loading_options(model: Model) -> Parameters:
    """Returns keyword arguments for `from_pretrained` and `pipeline`."""
    import transformers

    options: Parameters = {"trust_remote_code": trusts_remote_code()}
    if model.dtype:
        is_old = transformers.__version__.startswith("4.")
        options["torch_dtype" if is_old else "dtype"] = model.dtype
    return options


def load_pretrained(auto_class: str, model: Model) -> tuple[Any, Any]:
    """Returns the network, on its device, and its tokenizer."""
    import transformers

    options = loading_options(model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.path, **options)
    network = getattr(transformers, auto_class).from_pretrained(model.path, **options)
    return network.to(device()), tokenizer


def texts_of(inputs: Any, name: str = "inputs") -> list[str]:
    texts = [inputs] if isinstance(inputs, str) else inputs
    if not (isinstance(texts, list) and texts and all(isinstance(text, str) for text in texts)):
        raise BadRequest(f'"{name}" must be a string or a list of strings, and not an empty one')
    return texts


def length_of(value: Any) -> int:
    """Counts the characters of all text in a value. For sorting, that is close enough to tokens."""
    if isinstance(value, tuple | list | dict):
        return sum(map(length_of, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 0
