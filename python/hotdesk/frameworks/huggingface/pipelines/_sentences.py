"""Embeddings, similarities and rankings, by sentence-transformers."""

from collections.abc import Set
from typing import Any

from hotdesk.base.errors import warn
from hotdesk.frameworks.huggingface.common._codec import BadRequest
from hotdesk.frameworks.huggingface.common._model import Model
from hotdesk.frameworks.huggingface.pipelines import task
from hotdesk.frameworks.huggingface.pipelines.task import Call, Parameters, Task, Work

# Maps InferenceClient's options, which it sends beside `inputs`, to the library's parameters.
_OPTIONS = {
    "normalize": "normalize_embeddings",
    "prompt_name": "prompt_name",
    "dimensions": "truncate_dim",
}


class _Sentences(Task):
    library = "sentence_transformers"
    _CLASS: str

    def __init__(self, model: Model) -> None:
        import sentence_transformers

        options = task.loading_options(model)
        self.network = getattr(sentence_transformers, self._CLASS)(
            model.path,
            device=task.device(),
            trust_remote_code=options.pop("trust_remote_code"),
            model_kwargs=options,
        ).eval()
        self.tokenizer = getattr(self.network, "tokenizer", None)
        self._has_warned = False

    def _ignore(self, names: Set[str]) -> None:
        """Warns once of unknown parameters. Hugging Face ignores them, so they are no error."""
        if names and not self._has_warned:
            self._has_warned = True
            warn(f"ignoring a request's parameter {min(names)[:100]!r}, which this task lacks")


class Embedding(_Sentences):
    """Serves both embeddings and similarities. The shape of `inputs` says which is wanted."""

    _CLASS = "SentenceTransformer"

    def plan(self, call: Call) -> Work:
        given = {_OPTIONS.get(key, key): value for key, value in call.parameters.items()}
        self._ignore(given.keys() - _OPTIONS.values())
        options = {name: call.options[key] for key, name in _OPTIONS.items() if key in call.options}
        options |= {key: given[key] for key in _OPTIONS.values() if key in given}
        inputs = call.inputs
        if not isinstance(inputs, dict):
            name, rows = "embeddings", task.texts_of(inputs)
            combine: Any = (lambda vectors: vectors[0]) if isinstance(inputs, str) else list
        elif isinstance(inputs.get("source_sentence"), str):
            others = task.texts_of(inputs.get("sentences"), "inputs.sentences")
            name, rows, combine = "similarities", [inputs["source_sentence"], *others], _cosines
        else:
            raise BadRequest(
                '"inputs" must be a string, a list, or {"source_sentence": "...", "sentences": []}'
            )
        if call.is_from_client:
            return Work(rows=rows, parameters=options, finish=combine)
        return Work(rows=rows, parameters=options, finish=lambda found: {name: combine(found)})

    def run(self, rows: list[Any], parameters: Parameters) -> list[Any]:
        encode = self.network.encode
        return list(encode(rows, batch_size=len(rows), show_progress_bar=False, **parameters))


def _cosines(vectors: list[Any]) -> list[float]:
    import numpy

    units = numpy.array(vectors, numpy.float32)
    units /= numpy.linalg.norm(units, axis=1, keepdims=True).clip(1e-12)
    return list((units[1:] @ units[0]).tolist())


class Ranking(_Sentences):
    _CLASS = "CrossEncoder"

    def plan(self, call: Call) -> Work:
        self._ignore(call.parameters.keys())
        inputs = call.inputs
        if isinstance(inputs, dict) and "sentences" in inputs:
            inputs = inputs["sentences"]
        if isinstance(inputs, dict):
            query, texts = inputs.get("query"), task.texts_of(inputs.get("texts"), "inputs.texts")
            pairs, shows_texts = [[query, text] for text in texts], inputs.get("return_documents")

            def finish(scores: list[Any]) -> object:
                order = sorted(range(len(texts)), key=lambda index: -scores[index])
                shown = [{"text": text} if shows_texts else {} for text in texts]
                return [{"index": i, "score": scores[i], **shown[i]} for i in order]
        else:
            is_one = _is_pair(inputs)
            pairs = [inputs] if is_one else inputs

            def finish(scores: list[Any]) -> object:
                return {"scores": scores[0] if is_one else scores}

        if not (isinstance(pairs, list) and all(map(_is_pair, pairs))):
            raise BadRequest('"inputs" must be pairs of texts, or {"query": "...", "texts": []}')
        return Work(rows=[tuple(pair) for pair in pairs], parameters={}, finish=finish)

    def run(self, rows: list[Any], parameters: Parameters) -> list[Any]:
        scores = self.network.predict(rows, batch_size=len(rows), show_progress_bar=False)
        return list(scores.tolist())


def _is_pair(value: Any) -> bool:
    return isinstance(value, list) and [type(text) for text in value] == [str, str]
