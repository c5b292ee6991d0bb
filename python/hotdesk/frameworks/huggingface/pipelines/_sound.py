"""Speech to text, classifying sound, and text to speech."""

from dataclasses import replace
from typing import Any

from hotdesk.frameworks.huggingface.common._media import BadRequest
from hotdesk.frameworks.huggingface.common._model import Model
from hotdesk.frameworks.huggingface.pipelines import _decoding, _files, task
from hotdesk.frameworks.huggingface.pipelines._stock import Stock
from hotdesk.frameworks.huggingface.pipelines.task import Call, Parameters, Work

_WHISPER_WINDOW_S = 30
_SHAREABLE = {"language": str, "task": str, "max_new_tokens": int}  # Of a request's settings.
# With these of its own, a model samples, or carries text from one window to the next.
_UNSHAREABLE = "do_sample", "condition_on_prev_tokens", "return_timestamps"


class Listening(Stock):
    """Most of these models take no mask, so padding would change their answers."""

    takes_media = True

    def plan(self, call: Call) -> Work:
        return Work(rows=[self._samples(call)], parameters=call.parameters, is_alone=True)

    def _samples(self, call: Call) -> Any:
        return _files.audio(call.inputs, self._pipeline.feature_extractor.sampling_rate)


class Transcription(Listening):
    """Whisper pads every piece of sound to its window anyway, so it can be batched."""

    generates = True

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._is_whisper = self._pipeline.model.config.model_type == "whisper"

    @staticmethod
    def can_batch(model: Model) -> bool:
        from transformers import PretrainedConfig

        return bool(PretrainedConfig.get_config_dict(model.path)[0].get("model_type") == "whisper")

    def plan(self, call: Call) -> Work:
        parameters, samples = call.parameters, self._samples(call)
        asked = _decoding.take_nested(parameters)
        if not self._is_whisper:
            parameters = {**parameters, "generate_kwargs": asked} if asked else parameters
            return Work(rows=[samples], parameters=parameters, is_alone=True)

        if (parameters.get("chunk_length_s") or 0) > _WHISPER_WINDOW_S:
            raise BadRequest(f"chunk_length_s may be at most {_WHISPER_WINDOW_S}, Whisper's window")
        is_long = len(samples) > _WHISPER_WINDOW_S * self._pipeline.feature_extractor.sampling_rate
        is_plain = not parameters and all(type(asked[key]) is _SHAREABLE.get(key) for key in asked)
        work = Work(
            rows=[samples],
            parameters={**parameters, "generate_kwargs": asked},
            is_alone=is_long or not (is_plain and self._can_share()),
        )
        if is_long and not (
            parameters.get("chunk_length_s") or parameters.get("return_timestamps")
        ):
            # Whisper goes from one window to the next by its timestamps, which no one asked for.
            timed = {**work.parameters, "return_timestamps": True}
            return replace(work, parameters=timed, finish=_text_only)
        return work

    def _can_share(self) -> bool:
        own = self.network.generation_config
        is_plain = not any(getattr(own, name, None) for name in _UNSHAREABLE)
        return is_plain and _decoding.rounds_finely(self.network)

    def run(self, rows: list[Any], parameters: Parameters) -> list[Any]:
        return list(self._pipeline(rows, batch_size=len(rows), **parameters))


def _text_only(results: list[Any]) -> object:
    return {"text": results[0]["text"]}


class Speech(Stock):
    def plan(self, call: Call) -> Work:
        parameters = call.parameters
        if asked := _decoding.take_nested(parameters):
            parameters["generate_kwargs"] = asked
        task.texts_of(call.inputs)
        return Work(rows=[call.inputs], parameters=parameters, is_alone=True)
