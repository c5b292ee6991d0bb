"""Speech to text, audio classification, and text to speech."""

from dataclasses import replace
from typing import Any

from hotdesk.frameworks.huggingface.common._codec import BadRequest
from hotdesk.frameworks.huggingface.common._model import Model
from hotdesk.frameworks.huggingface.pipelines import _decoding, _files, task
from hotdesk.frameworks.huggingface.pipelines._stock import Stock
from hotdesk.frameworks.huggingface.pipelines.task import Call, Parameters, Work

_WHISPER_WINDOW_S = 30
_BATCHABLE = {
    "language": str,
    "task": str,
    "max_new_tokens": int,
}  # The only generation settings, with their types, that a batched Whisper request may have.
# Config keys that rule out batching: they make Whisper sample, or carry text between audio windows.
_UNBATCHABLE = "do_sample", "condition_on_prev_tokens", "return_timestamps"


class AudioClassification(Stock):
    """Classifies audio, unbatched: most models take no mask, so padding would change answers."""

    takes_media = True

    def plan(self, call: Call) -> Work:
        return Work(rows=[self._samples(call)], parameters=call.parameters, is_alone=True)

    def _samples(self, call: Call) -> Any:
        return _files.audio(call.inputs, self._pipeline.feature_extractor.sampling_rate)


class Transcription(AudioClassification):
    """Speech to text. Only Whisper is batched, as it pads all audio to 30 s anyway."""

    generates = True

    @classmethod
    def can_batch(cls, model: Model) -> bool:
        from transformers import PretrainedConfig

        return bool(PretrainedConfig.get_config_dict(model.path)[0].get("model_type") == "whisper")

    def plan(self, call: Call) -> Work:
        parameters, samples = call.parameters, self._samples(call)
        asked = _decoding.take_nested(parameters)
        if self.network.config.model_type != "whisper":
            parameters = {**parameters, "generate_kwargs": asked} if asked else parameters
            return Work(rows=[samples], parameters=parameters, is_alone=True)

        if (parameters.get("chunk_length_s") or 0) > _WHISPER_WINDOW_S:
            raise BadRequest(f"chunk_length_s may be at most {_WHISPER_WINDOW_S}, Whisper's window")
        is_long = len(samples) > _WHISPER_WINDOW_S * self._pipeline.feature_extractor.sampling_rate
        is_plain = not parameters and all(type(asked[key]) is _BATCHABLE.get(key) for key in asked)
        work = Work(
            rows=[samples],
            parameters={**parameters, "generate_kwargs": asked},
            is_alone=is_long or not (is_plain and self._allows_batch()),
        )
        is_timed = parameters.get("chunk_length_s") or parameters.get("return_timestamps")
        if is_long and not is_timed:
            # Whisper needs timestamps to move from window to window. The reply leaves them out.
            timed = {**work.parameters, "return_timestamps": True}
            return replace(work, parameters=timed, finish=lambda found: {"text": found[0]["text"]})
        return work

    def _allows_batch(self) -> bool:
        own = self.network.generation_config
        is_plain = not any(getattr(own, name, None) for name in _UNBATCHABLE)
        return is_plain and _decoding.has_full_precision(self.network)

    def run(self, rows: list[Any], parameters: Parameters) -> list[Any]:
        return list(self._pipeline(rows, batch_size=len(rows), **parameters))


class Speech(Stock):
    def plan(self, call: Call) -> Work:
        if asked := _decoding.take_nested(call.parameters):
            call.parameters["generate_kwargs"] = asked
        task.texts_of(call.inputs)  # Raises unless the inputs are text.
        return super().plan(call)
