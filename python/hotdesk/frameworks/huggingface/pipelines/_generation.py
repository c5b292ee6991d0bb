"""Text generation from a prompt or a chat, as one reply or as a stream of tokens."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from hotdesk.frameworks.huggingface.common._codec import BadRequest
from hotdesk.frameworks.huggingface.common._model import Model
from hotdesk.frameworks.huggingface.pipelines import _decoding
from hotdesk.frameworks.huggingface.pipelines._stock import Text
from hotdesk.frameworks.huggingface.pipelines.task import Call, Parameters, Work


class Generation(Text):
    generates = True

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        tokenizer = self.tokenizer
        tokenizer.padding_side = "left"
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
        self._unprinted = _decoding.unprinted_ids(tokenizer)
        # The pipeline's defaults apply where neither the request nor the model sets a value.
        of_pipeline = getattr(self._pipeline, "_default_generation_config", None)
        of_model = self._pipeline.model.generation_config.to_diff_dict()
        self._defaults = {**(of_pipeline.to_diff_dict() if of_pipeline else {}), **of_model}
        if "max_length" in of_model and "max_new_tokens" not in of_model:
            self._defaults.pop("max_new_tokens", None)

    def plan(self, call: Call) -> Work:
        parameters = _decoding.flatten(call.parameters)
        if stop := parameters.pop("stop", None):
            parameters["stop_strings"] = stop
        work = super().plan(replace(call, parameters=parameters))
        if not call.options.get("stream"):
            return work
        if len(work.rows) > 1 or parameters.get("num_return_sequences", 1) != 1:
            raise BadRequest(
                'a stream has one input and one sequence. Ask for one, or leave "stream" out'
            )
        return replace(work, is_stream=True, is_alone=True)

    def run(self, rows: list[Any], parameters: Parameters) -> list[Any]:
        with _decoding.seeded(parameters) as rest:
            if "stop_strings" in rest:
                return [self._generate(row, rest) for row in rows]
            return super().run(rows, rest)

    def stream(self, row: Any, parameters: Parameters, emit: Callable[[object], None]) -> None:
        events = _Events(self.tokenizer, emit)
        with _decoding.seeded(parameters) as rest:
            self._generate(row, {**rest, "streamer": events})

    def _generate(self, row: Any, parameters: Parameters) -> Any:
        return self._pipeline(row, tokenizer=self.tokenizer, **parameters)

    def _allows_batch(self, parameters: Parameters) -> bool:
        settings = {**self._defaults, **parameters}
        if "max_length" in parameters and "max_new_tokens" not in parameters:
            settings["max_new_tokens"] = None
        prints_special_tokens = getattr(self.tokenizer, "response_template", None)
        if self.tokenizer.pad_token_id is None or prints_special_tokens:
            return False
        return _decoding.can_batch(self.network, settings, self._unprinted)


class _Events:
    """A transformers streamer that makes the events that InferenceClient reads.

    The last event has the whole text, so each token waits until we know whether it is the last.
    """

    def __init__(self, tokenizer: Any, emit: Callable[[object], None]) -> None:
        self._tokenizer, self._emit = tokenizer, emit
        self._has_seen_prompt = False
        self._ids: list[int] = []
        self._text = ""

    def put(self, tokens: Any) -> None:
        if not self._has_seen_prompt:
            self._has_seen_prompt = True
            return
        for token in tokens.flatten().tolist():
            self._send(is_last=False)
            self._ids.append(token)

    def end(self) -> None:
        self._send(is_last=True)

    def _send(self, *, is_last: bool) -> None:
        if not self._ids:
            return
        whole = self._tokenizer.decode(
            self._ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        if not is_last:
            whole = whole.rstrip("\ufffd")  # A character may span several tokens.
        piece, self._text = whole[len(self._text) :], max(whole, self._text, key=len)
        is_special = self._ids[-1] in self._tokenizer.all_special_ids
        token = {"id": self._ids[-1], "text": piece, "logprob": None, "special": is_special}
        event = {"index": len(self._ids), "token": token, "details": None}
        self._emit({**event, "generated_text": whole if is_last else None})
