"""What every default pipeline looks like to the code that batches it.

A request becomes `Work`: some rows, the parameters that they share, and a way to make the answer of
their results. Rows of any requests with equal parameters may then run as one batch.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hotdesk.frameworks.huggingface.common._media import BadRequest
from hotdesk.frameworks.huggingface.common._model import Model, trusts_remote_code
from hotdesk.frameworks.huggingface.pipelines import _limits

Parameters = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Call:
    """A request, decoded."""

    inputs: Any
    parameters: Parameters
    options: dict[str, Any]  # The whole body, since some clients put parameters beside `inputs`.
    # InferenceClient cannot read some of the container's answers, so it gets the shape that it can.
    is_from_client: bool

    @staticmethod
    def of(data: dict[str, Any], *, is_from_client: bool) -> "Call":
        parameters = data.get("parameters") or {}
        if not isinstance(parameters, dict):
            raise BadRequest('"parameters" must be an object, as in {"top_k": 2}')
        if "inputs" not in data:
            raise BadRequest('the body needs an "inputs" key, as in {"inputs": "some text"}')
        parameters.pop("batch_size", None)
        _limits.check(parameters)
        return Call(
            inputs=data["inputs"],
            parameters=parameters,
            options=data,
            is_from_client=is_from_client,
        )


@dataclass(frozen=True, kw_only=True)
class Work:
    rows: list[Any]
    parameters: Parameters
    finish: Callable[[list[Any]], object] = lambda results: results[0]
    is_alone: bool = False  # Whether a batch could change its answer.
    is_stream: bool = False


class Task:
    """Constructed once in each replica. What runs the model is called on the model's thread."""

    network: Any  # The torch module.
    tokenizer: Any  # Where texts are batched.
    generates = False  # Whether its batches go through the model's `generate`.
    takes_media = False  # If so, `plan` is too slow for the event loop.

    def __init__(self, model: Model) -> None:
        raise NotImplementedError

    @staticmethod
    def import_libraries() -> None:
        """Called in the template, so that replicas share them."""
        import transformers.pipelines  # noqa: F401

    @staticmethod
    def can_batch(model: Model) -> bool:
        return True

    def plan(self, call: Call) -> Work:
        """Raises BadRequest."""
        raise NotImplementedError

    def run(self, rows: list[Any], parameters: Parameters) -> list[Any]:
        raise NotImplementedError

    def run_alone(self, row: Any, parameters: Parameters) -> Any:
        """With no padding at all. Pipelines change some of the values that they are given."""
        return self.run([row], copy.deepcopy(parameters))[0]

    def models(self) -> list[Any]:
        """The whole models in `network`, the outermost first."""
        from transformers import PreTrainedModel

        return [each for each in self.network.modules() if isinstance(each, PreTrainedModel)]

    def stream(self, row: Any, parameters: Parameters, emit: Callable[[object], None]) -> None:
        raise NotImplementedError


def device() -> str:
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def loading_options(model: Model) -> Parameters:
    """For `from_pretrained` and `pipeline`."""
    import transformers

    options: Parameters = {"trust_remote_code": trusts_remote_code()}
    if model.dtype:
        is_old = transformers.__version__.startswith("4.")
        options["torch_dtype" if is_old else "dtype"] = model.dtype
    return options


def texts_of(inputs: Any, name: str = "inputs") -> list[str]:
    texts = [inputs] if isinstance(inputs, str) else inputs
    if not (isinstance(texts, list) and texts and all(isinstance(text, str) for text in texts)):
        raise BadRequest(f'"{name}" must be a string or a list of strings, and not an empty one')
    return texts


def length_of(value: Any) -> int:
    """Characters, which are near enough to tokens for sorting. 0 for what is not text."""
    if isinstance(value, tuple | list | dict):
        return sum(map(length_of, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 0


def spread(inputs: Any, parameters: Parameters) -> tuple[tuple[Any, ...], Parameters]:
    """The arguments of a call, for which the container spreads an object in `inputs`."""
    if not isinstance(inputs, dict):
        return (inputs,), parameters
    _limits.check({key: inputs[key] for key in inputs.keys() - {"table"}}, may_name_files=True)
    return (), {**inputs, **parameters}
