"""Transcribes speech with Whisper. Clips that arrive together share a batch."""

import wave
from pathlib import Path

import bentoml
import numpy
from bentoml.exceptions import BadInput

MODEL = "openai/whisper-tiny"
SAMPLES_PER_S = 16_000
CLIP_SAMPLES = 30 * SAMPLES_PER_S  # All that Whisper hears at once.


@bentoml.service(traffic={"timeout": 300})
class Whisper:
    def __init__(self) -> None:
        import torch
        from transformers import WhisperForConditionalGeneration, WhisperProcessor

        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.processor = WhisperProcessor.from_pretrained(MODEL)
        self.model = WhisperForConditionalGeneration.from_pretrained(MODEL).to(self.device)

    @bentoml.api(batchable=True, max_batch_size=8)
    def hear(self, clips: numpy.ndarray) -> list[str]:
        heard = self.processor(list(clips), sampling_rate=SAMPLES_PER_S, return_tensors="pt")
        tokens = self.model.generate(heard.input_features.to(self.device), task="transcribe")
        return [text.strip() for text in self.processor.batch_decode(tokens, True)]


@bentoml.service(traffic={"timeout": 300})
class Transcriber:
    whisper = bentoml.depends(Whisper)

    @bentoml.api
    async def transcribe(self, audio: Path) -> str:
        samples = read_wav(audio)
        clips = numpy.pad(samples, (0, -len(samples) % CLIP_SAMPLES)).reshape(-1, CLIP_SAMPLES)
        return " ".join(await self.whisper.to_async.hear(clips))


def read_wav(path: Path) -> numpy.ndarray:
    """One channel, at Whisper's rate."""
    try:
        with wave.open(str(path)) as file:
            shape, frames = file.getparams(), file.readframes(file.getnframes())
    except (wave.Error, EOFError):
        raise BadInput("send a WAV file") from None
    count = len(frames) // (2 * shape.nchannels)
    if shape.sampwidth != 2 or shape.framerate < 8000 or not count:
        raise BadInput("send some 16-bit samples, at 8,000 a second or more")
    samples = numpy.frombuffer(frames, "<i2", count * shape.nchannels).reshape(count, -1)
    moments = numpy.arange(0, count, shape.framerate / SAMPLES_PER_S)
    resampled = numpy.interp(moments, numpy.arange(count), samples.mean(axis=1) / 2**15)
    return numpy.asarray(resampled, dtype="float32")
