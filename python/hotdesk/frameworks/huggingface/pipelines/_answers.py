"""Finding a question's answer in a text, for which transformers 5 has no pipeline."""

from typing import Any

from hotdesk.frameworks.huggingface._media import BadRequest
from hotdesk.frameworks.huggingface._model import Model
from hotdesk.frameworks.huggingface.pipelines import task
from hotdesk.frameworks.huggingface.pipelines.task import Call, Parameters, Task, Work

_DEFAULTS = {
    "top_k": 1,
    "max_answer_len": 15,
    "max_seq_len": 384,
    "max_question_len": 64,
    "doc_stride": 128,
    "handle_impossible_answer": False,
    "align_to_words": True,
}
_WINDOWS_AT_ONCE = 32
_WINDOW_MIN = 32  # Tokens.

Span = tuple[int, int]  # Of characters in the context.


class Answering(Task):
    """A long context is read in overlapping windows. A span's score is P(start) times P(end)."""

    def __init__(self, model: Model) -> None:
        from transformers import AutoModelForQuestionAnswering, AutoTokenizer

        options = task.loading_options(model)
        self._tokenizer: Any = AutoTokenizer.from_pretrained(model.path, **options)
        self.network = AutoModelForQuestionAnswering.from_pretrained(model.path, **options)
        self.network.to(task.device())

    def plan(self, call: Call) -> Work:
        for key in call.parameters.keys() - _DEFAULTS:
            raise BadRequest(f"there is no parameter {key!r}. There are {', '.join(_DEFAULTS)}")
        if call.parameters.get("max_seq_len", _WINDOW_MIN) < _WINDOW_MIN:
            raise BadRequest(f"max_seq_len must be at least {_WINDOW_MIN}")
        asked = call.inputs if isinstance(call.inputs, list) else [call.inputs]
        rows = [(x.get("question"), x.get("context")) if isinstance(x, dict) else () for x in asked]
        if not all(row and all(isinstance(text, str) and text for text in row) for row in rows):
            raise BadRequest('"inputs" must be {"question": "...", "context": "..."}')
        return Work(
            rows=rows,
            parameters={**_DEFAULTS, **call.parameters},
            finish=lambda results: results if asked is call.inputs else results[0],
        )

    def run(self, rows: list[Any], parameters: Parameters) -> list[Any]:
        import torch

        length = min(parameters["max_seq_len"], self._tokenizer.model_max_length)
        # The context must keep more of a window than the stride, or the tokenizer would panic.
        question_length = min(parameters["max_question_len"], length // 4)
        windows = self._tokenizer(
            [self._shorten(question, question_length) for question, _ in rows],
            [context for _, context in rows],
            padding=True,
            truncation="only_second",
            max_length=length,
            stride=min(parameters["doc_stride"], length // 2),
            return_overflowing_tokens=True,
            return_tensors="pt",
        )
        owners = windows.pop("overflow_to_sample_mapping").tolist()
        scores: list[dict[Span, float]] = [{} for _ in rows]
        for first in range(0, len(owners), _WINDOWS_AT_ONCE):
            part = slice(first, first + _WINDOWS_AT_ONCE)
            with torch.inference_mode():
                logits = self.network(
                    **{k: v[part].to(self.network.device) for k, v in windows.items()}
                )
            ends = logits.start_logits.float().cpu(), logits.end_logits.float().cpu()
            for index, (start, end) in enumerate(zip(*ends, strict=True), first):
                _score(windows.encodings[index], start, end, parameters, scores[owners[index]])
        return [_best(found, row[1], parameters) for found, row in zip(scores, rows, strict=True)]

    def _shorten(self, text: str, tokens_max: int) -> str:
        found = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        dropped = found["offset_mapping"][tokens_max:]
        return text[: dropped[0][0]] if dropped else text


def _score(window: Any, start: Any, end: Any, asked: Parameters, found: dict[Span, float]) -> None:
    import torch

    in_context = torch.tensor([sequence == 1 for sequence in window.sequence_ids])
    allowed = in_context.clone()
    allowed[0] = True  # The first token stands for "no answer".
    start, end = (logits.masked_fill(~allowed, -torch.inf).softmax(0) for logits in (start, end))
    if asked["handle_impossible_answer"]:
        found[0, 0] = min(found.get((0, 0), 1), float(start[0] * end[0]))

    spans = (
        torch.outer(start * in_context, end * in_context).triu().tril(asked["max_answer_len"] - 1)
    )
    best = spans.flatten().topk(min(2 * asked["top_k"] + 10, spans.numel()))
    for score, place in zip(best.values.tolist(), best.indices.tolist(), strict=True):
        if score <= 0:
            break
        first, last = (window.offsets[token] for token in divmod(place, len(start)))
        if asked["align_to_words"]:
            words = (window.word_ids[token] for token in divmod(place, len(start)))
            first, last = (window.word_to_chars(word, 1) for word in words)
        found[first[0], last[1]] = max(score, found.get((first[0], last[1]), 0))


def _best(found: dict[Span, float], context: str, asked: Parameters) -> object:
    ranked = sorted(found.items(), key=lambda item: -item[1])[: asked["top_k"]]
    answers = [
        {"score": score, "start": start, "end": end, "answer": context[start:end]}
        for (start, end), score in ranked
    ]
    return answers[0] if len(answers) == 1 else answers
