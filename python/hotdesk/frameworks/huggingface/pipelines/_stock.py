"""Tasks that use the pipelines of transformers, on text and on images."""

from dataclasses import replace
from typing import Any

from hotdesk.frameworks.huggingface.common._codec import BadRequest
from hotdesk.frameworks.huggingface.common._model import Model
from hotdesk.frameworks.huggingface.pipelines import _files, _limits, task
from hotdesk.frameworks.huggingface.pipelines.task import Call, Parameters, Task, Work

_FEATURES_CHARACTERS_MAX = 100_000  # Per feature-extraction request, as each token yields a vector.
# The parameters that allow a batch, since they treat each row by itself.
_BATCHABLE = {
    *("top_k", "function_to_apply", "truncation", "max_length", "padding", "add_special_tokens"),
    *("aggregation_strategy", "ignore_labels", "stride", "targets"),
    *("candidate_labels", "hypothesis_template", "multi_label"),
}


class Stock(Task):
    """Runs one request at a time, and returns the pipeline's answer unchanged."""

    is_batchable = False

    def __init__(self, model: Model) -> None:
        from transformers import pipeline

        self._pipeline: Any = pipeline(model.task, model.path, **task.loading_options(model))
        self.network = self._pipeline.model

    def plan(self, call: Call) -> Work:
        return Work(rows=[call.inputs], parameters=call.parameters, is_alone=True)

    def run(self, rows: list[Any], parameters: Parameters) -> list[Any]:
        (inputs,) = rows
        if not isinstance(inputs, dict):
            return [self._pipeline(inputs, **parameters)]
        # As on Inference Endpoints, an object in "inputs" holds keyword arguments.
        _limits.check({key: inputs[key] for key in inputs.keys() - {"table"}}, may_name_files=True)
        return [self._pipeline(**{**inputs, **parameters})]


class Text(Stock):
    """A pipeline that takes text. Each text in a request is one row of a batch."""

    is_batchable = True

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.tokenizer = self._pipeline.tokenizer
        _limits.limit_tokens(self.network, self.tokenizer)

    def plan(self, call: Call) -> Work:
        rows = call.inputs if isinstance(call.inputs, list) else [call.inputs]
        if not rows:
            raise BadRequest('"inputs" is an empty list. Send at least one')
        if not all(isinstance(row, str) for row in rows):
            return super().plan(call)
        return Work(
            rows=rows,
            parameters=call.parameters,
            finish=list
            if rows is call.inputs
            else lambda results: self._finish_single(results[0], call),
            is_alone=not self._allows_batch(call.parameters),
        )

    def run(self, rows: list[Any], parameters: Parameters) -> list[Any]:
        if not isinstance(rows[0], str):
            return super().run(rows, parameters)
        return self._run_texts(rows, parameters)

    def _allows_batch(self, parameters: Parameters) -> bool:
        return self.tokenizer.pad_token_id is not None and parameters.keys() <= _BATCHABLE

    def _run_texts(self, texts: list[str], parameters: Parameters) -> list[Any]:
        if len(texts) == 1:
            return [self._pipeline(texts[0], **parameters)]
        return list(self._pipeline(texts, batch_size=len(texts), **parameters))

    def _finish_single(self, result: Any, call: Call) -> object:
        """Returns the reply to a text that was not sent in a list."""
        return result


class Classification(Text):
    """Classifies text. Without `top_k`, a lone text's answer is in a list, as in transformers."""

    def _run_texts(self, texts: list[str], parameters: Parameters) -> list[Any]:
        results = super()._run_texts(texts, parameters)
        return results[0] if len(texts) == 1 and "top_k" not in parameters else results

    def _finish_single(self, result: Any, call: Call) -> object:
        return result if "top_k" in call.parameters else [result]


class TokenClassification(Text):
    def plan(self, call: Call) -> Work:
        if call.parameters.get("is_split_into_words"):  # Then a list is the words of one text.
            return Stock.plan(self, call)
        return super().plan(call)

    def _allows_batch(self, parameters: Parameters) -> bool:
        """Batches only with right padding, since left padding would shift each token's index."""
        return self.tokenizer.padding_side == "right" and super()._allows_batch(parameters)


class FillMask(Text):
    def plan(self, call: Call) -> Work:
        """Unwraps a list of one text, which transformers answers as it does the bare text."""
        is_one = isinstance(call.inputs, list) and len(call.inputs) == 1
        return super().plan(replace(call, inputs=call.inputs[0]) if is_one else call)


class Features(Text):
    """Feature extraction: a vector for each token. Those of a batch's padding are removed."""

    def plan(self, call: Call) -> Work:
        if task.length_of(call.inputs) > _FEATURES_CHARACTERS_MAX:
            raise BadRequest(f"the texts may have {_FEATURES_CHARACTERS_MAX} characters in all")
        return super().plan(call)

    def _allows_batch(self, parameters: Parameters) -> bool:
        is_plain = not parameters and self.tokenizer.padding_side == "right"
        return is_plain and super()._allows_batch(parameters)

    def _run_texts(self, texts: list[str], parameters: Parameters) -> list[Any]:
        results = super()._run_texts(texts, parameters)
        if len(texts) == 1:
            return results
        tokens = self.tokenizer(texts)["input_ids"]
        return [[each[0][: len(ids)]] for each, ids in zip(results, tokens, strict=True)]


class ZeroShot(Text):
    def plan(self, call: Call) -> Work:
        inputs, parameters = call.inputs, call.parameters
        if isinstance(inputs, dict):
            inputs = inputs.get("text", inputs.get("sequences"))
        labels = parameters.pop("candidateLabels", parameters.get("candidate_labels"))
        if isinstance(labels, str):
            labels = [label.strip() for label in labels.split(",") if label.strip()]
        parameters["candidate_labels"] = task.texts_of(labels, "parameters.candidate_labels")
        if len(task.texts_of(inputs)) * len(labels) > _limits.ROWS_MAX:
            raise BadRequest(f"texts times labels may be at most {_limits.ROWS_MAX}. Send fewer")
        return super().plan(replace(call, inputs=inputs))

    def run_alone(self, row: Any, parameters: Parameters) -> Any:
        return self._pipeline(row, **parameters)

    def _run_texts(self, texts: list[str], parameters: Parameters) -> list[Any]:
        # The model sees a text once with each label, so even a lone one is a batch.
        size = max(len(texts), min(len(parameters["candidate_labels"]), 16))
        results = self._pipeline(texts, batch_size=size, **parameters)
        return results if isinstance(results, list) else [results]

    def _finish_single(self, result: Any, call: Call) -> object:
        if not call.is_from_client:
            return result
        pairs = zip(result["labels"], result["scores"], strict=True)
        return [{"label": label, "score": score} for label, score in pairs]


class Table(Stock):
    def plan(self, call: Call) -> Work:
        inputs = call.inputs if isinstance(call.inputs, dict) else {}
        query = inputs.get("query", inputs.get("question"))
        if not (query and isinstance(inputs.get("table"), dict)):
            raise BadRequest('"inputs" must be {"query": "...", "table": {"a column": ["..."]}}')
        return super().plan(replace(call, inputs={"query": query, "table": inputs["table"]}))


class Vision(Stock):
    """The fallback for tasks with no class. Unbatched: padding changes detections and segments."""

    takes_media = True

    def plan(self, call: Call) -> Work:
        return super().plan(replace(call, inputs=_files.with_images(call.inputs)))


class ImageClassification(Vision):
    is_batchable = True

    def plan(self, call: Call) -> Work:
        return Work.of_each(_files.image(call.inputs), call.parameters)

    def run(self, rows: list[Any], parameters: Parameters) -> list[Any]:
        return list(self._pipeline(rows, batch_size=len(rows), **parameters))
