"""Speech to text, classifying sound, and text to speech."""

from typing import Any

from hotdesk.frameworks.huggingface._model import Model
from hotdesk.frameworks.huggingface.pipelines import _decoding, _files, task
from hotdesk.frameworks.huggingface.pipelines._stock import Stock
from hotdesk.frameworks.huggingface.pipelines.task import Call, Parameters, Work

_WHISPER_WINDOW_S = 30


class Listening(Stock):
    """Most of these models take no mask, so padding would change their answers."""

    takes_media = True

    def plan(self, call: Call) -> Work:
        return Work(rows=[self._samples(call)], parameters=call.parameters, is_alone=True)

    def _samples(self, call: Call) -> Any:
        return _files.audio(call.inputs, self._pipeline.feature_extractor.sampling_rate)


class Transcription(Listening):
    """Whisper pads every piece of sound to its window anyway, so it can be batched."""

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

        model = self._pipeline.model
        if getattr(model.generation_config, "is_multilingual", False):
            asked = {"language": "en", "task": "transcribe", **asked}
        is_long = len(samples) > _WHISPER_WINDOW_S * self._pipeline.feature_extractor.sampling_rate
        if is_long:
            parameters = {"chunk_length_s": _WHISPER_WINDOW_S, "ignore_warning": True, **parameters}
        is_plain = not parameters and asked.keys() <= {"language", "task", "max_new_tokens"}
        is_sampled = getattr(model.generation_config, "do_sample", False)
        return Work(
            rows=[samples],
            parameters={**parameters, "generate_kwargs": asked},
            is_alone=is_sampled or not (is_plain and _decoding.rounds_finely(model)),
        )

    def run(self, rows: list[Any], parameters: Parameters) -> list[Any]:
        return list(self._pipeline(rows, batch_size=len(rows), **parameters))


class Speech(Stock):
    def plan(self, call: Call) -> Work:
        parameters = call.parameters
        if asked := _decoding.take_nested(parameters):
            parameters["generate_kwargs"] = asked
        task.texts_of(call.inputs)
        return Work(rows=[call.inputs], parameters=parameters, is_alone=True)
