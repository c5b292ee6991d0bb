"""Question answering, for which transformers 5 has no pipeline."""

from typing import Any, NamedTuple

from hotdesk.frameworks.huggingface.common._codec import BadRequest
from hotdesk.frameworks.huggingface.common._model import Model
from hotdesk.frameworks.huggingface.pipelines import task
from hotdesk.frameworks.huggingface.pipelines.task import Call, Parameters, Task, Work

_DEFAULTS = {
    "top_k": 1,
    "max_answer_len": 15,
    "max_seq_len": 384,
    "max_question_len": None,
    "doc_stride": 128,
    "handle_impossible_answer": False,
    "align_to_words": True,
}
_WINDOWS_AT_ONCE = 32
_WINDOW_MIN = 32  # Tokens.

Span = tuple[int, int]  # The start and the end in the context, in characters.


class _Window(NamedTuple):
    inputs: dict[str, list[int]]
    encoding: Any
    scores: dict[Span, float]  # Shared by the windows of one context.


class QuestionAnswering(Task):
    """A long context is read in overlapping windows. A span's score is P(start) times P(end)."""

    def __init__(self, model: Model) -> None:
        self.network, self.tokenizer = task.load_pretrained("AutoModelForQuestionAnswering", model)
        self.tokenizer.padding_side = "right"

    def plan(self, call: Call) -> Work:
        for key in call.parameters.keys() - _DEFAULTS:
            raise BadRequest(f"there is no parameter {key!r}. There are {', '.join(_DEFAULTS)}")
        if call.parameters.get("max_seq_len", _WINDOW_MIN) < _WINDOW_MIN:
            raise BadRequest(f"max_seq_len must be at least {_WINDOW_MIN}")
        asked = call.inputs if isinstance(call.inputs, list) else [call.inputs]
        rows = [(x.get("question"), x.get("context")) if isinstance(x, dict) else () for x in asked]
        if not all(row and all(isinstance(text, str) and text for text in row) for row in rows):
            raise BadRequest('"inputs" must be {"question": "...", "context": "..."}')
        inputs = rows if asked is call.inputs else rows[0]
        return Work.of_each(inputs, {**_DEFAULTS, **call.parameters})

    def run(
        self, rows: list[Any], parameters: Parameters, at_once: int = _WINDOWS_AT_ONCE
    ) -> list[Any]:
        import torch

        scores: list[dict[Span, float]] = [{} for _ in rows]
        windows = [
            window
            for (question, context), found in zip(rows, scores, strict=True)
            for window in self._cut_into_windows(question, context, parameters, found)
        ]
        for first in range(0, len(windows), at_once):
            part = windows[first : first + at_once]
            inputs = self.tokenizer.pad([window.inputs for window in part], return_tensors="pt")
            with torch.inference_mode():
                logits = self.network(**inputs.to(self.network.device))
            ends = logits.start_logits.float().cpu(), logits.end_logits.float().cpu()
            for window, start, end in zip(part, *ends, strict=True):
                count = len(window.encoding)
                _score(window.encoding, start[:count], end[:count], parameters, window.scores)
        return [_best(found, row[1], parameters) for found, row in zip(scores, rows, strict=True)]

    def _cut_into_windows(
        self, question: str, context: str, asked: Parameters, scores: dict[Span, float]
    ) -> list[_Window]:
        """Cuts the context into overlapping windows. Only max_question_len cuts the question."""
        length = min(asked["max_seq_len"], self.tokenizer.model_max_length)
        found = self.tokenizer(question, add_special_tokens=False, return_offsets_mapping=True)
        offsets, most = found["offset_mapping"], asked["max_question_len"]
        if most is not None and len(offsets) > most:
            question, offsets = question[: offsets[most][0]], offsets[:most]
        free = length - len(offsets) - self.tokenizer.num_special_tokens_to_add(pair=True)
        if free < length // 4:
            raise BadRequest(
                f"the question has {len(offsets)} tokens, and may fill only three quarters of a "
                f"window of {length}. Shorten it, or set max_question_len or max_seq_len"
            )
        cut = self.tokenizer(
            question,
            context,
            truncation="only_second",
            max_length=length,
            stride=min(asked["doc_stride"], length // 2, free * 3 // 4),  # Windows must advance.
            return_overflowing_tokens=True,
        )
        del cut["overflow_to_sample_mapping"]
        return [
            _Window({name: values[at] for name, values in cut.items()}, encoding, scores)
            for at, encoding in enumerate(cut.encodings)
        ]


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
