"""Decodes the images and the audio in a request.

transformers would fetch a string as a URL or open it as a file. Requests are untrusted, so it only
ever gets decoded values.
"""

import base64
import io
import os
import shutil
import subprocess
import wave
from typing import Any

from hotdesk.frameworks.huggingface.common import _codec
from hotdesk.frameworks.huggingface.common._codec import BadRequest
from hotdesk.frameworks.huggingface.pipelines import _limits

_PIXELS_MAX = 64_000_000  # The total for all images in a request.
_ASPECT_MAX = 100  # Limits long side / short side: models scale the short side up to a fixed size.
_AUDIO_S_MAX = 3600
_SAMPLE_RATE_MAX = 384_000
_FFMPEG_S_MAX = 120
# The formats that ffmpeg may read. Playlists are left out, since they name other files.
_CONTAINERS = "wav,flac,mp3,ogg,matroska,webm,mov,aac,amr,aiff"


def image(value: Any) -> Any:
    """Decodes an image, or a list of images."""
    items = value if isinstance(value, list) else [value]
    if any(isinstance(item, dict | list) for item in items):
        raise BadRequest('"inputs" must be an image in base64, or a list of them')
    return with_images(value)


def with_images(inputs: Any) -> Any:
    """Decodes as an image each value that transformers would open as a file."""
    pixels_left = _PIXELS_MAX

    def decode(value: Any, key: str) -> Any:
        nonlocal pixels_left
        if isinstance(value, dict):
            return {name: decode(item, name) for name, item in value.items()}
        if isinstance(value, list):
            return [decode(item, key) for item in value]
        if not _limits.names_file(key):
            return value
        if not _codec.is_instance(value, "PIL.Image", "Image"):
            value = _codec.decode_image(_bytes(value, "an image"))
        pixels_left -= value.width * value.height
        if pixels_left < 0 or max(value.size) > _ASPECT_MAX * min(value.size):
            raise BadRequest(
                f"a request's images may have {_PIXELS_MAX} pixels in all, and none be more than "
                f"{_ASPECT_MAX} times as long as it is wide. Send fewer, or smaller ones"
            )
        return value

    return decode(inputs, "inputs")


def bytes_in(value: Any) -> int:
    """Returns the memory that decoded images and audio take."""
    if isinstance(value, list | dict):
        return sum(map(bytes_in, value.values() if isinstance(value, dict) else value))
    is_image = _codec.is_instance(value, "PIL.Image", "Image")
    return int(4 * value.width * value.height if is_image else getattr(value, "nbytes", 0))


def audio(value: Any, rate: int) -> Any:
    """Returns one channel of float32, at `rate` samples a second."""
    data = _bytes(value, "audio")
    samples = _by_ffmpeg(data, rate) if shutil.which("ffmpeg") else _from_wav(data, rate)
    if not 0 < len(samples) <= _AUDIO_S_MAX * rate:
        raise BadRequest(f"the audio is empty, or longer than {_AUDIO_S_MAX} s. Send it in parts")
    return samples


def _bytes(value: Any, what: str) -> bytes:
    if isinstance(value, bytes):
        return value
    try:
        text = value.partition(",")[2] if value.startswith("data:") else value
        return base64.b64decode("".join(text.split()), validate=True)
    except (AttributeError, ValueError):
        raise BadRequest(
            f"expected {what}, as the request's body or in base64. URLs and paths are not opened"
        ) from None


def _by_ffmpeg(data: bytes, rate: int) -> Any:
    import numpy

    # ffmpeg needs a file, because MP4 cannot be read from a pipe.
    with open(os.memfd_create("audio"), "w+b") as file:
        file.write(data)
        file.flush()
        command = ["ffmpeg", "-v", "error", "-nostdin", "-protocol_whitelist", "file"]
        command += ["-format_whitelist", _CONTAINERS, "-i", "/dev/stdin"]
        command += ["-t", str(_AUDIO_S_MAX + 1), "-ac", "1", "-ar", str(rate), "-f", "f32le", "-"]
        try:
            done = subprocess.run(command, stdin=file, capture_output=True, timeout=_FFMPEG_S_MAX)
        except subprocess.TimeoutExpired:
            raise BadRequest(
                f"the audio takes over {_FFMPEG_S_MAX} s to decode. Send it in parts"
            ) from None
    if done.returncode:
        why = done.stderr.decode(errors="replace").strip().rpartition(": ")[2]
        raise BadRequest(f"the audio cannot be read: {why}. Send WAV, FLAC, MP3, Ogg, WebM or M4A")
    return numpy.frombuffer(done.stdout, numpy.float32).copy()


def _from_wav(data: bytes, rate: int) -> Any:
    import numpy

    try:
        with wave.open(io.BytesIO(data)) as file:
            channels, width, own_rate = file.getparams()[:3]
            frames = file.readframes(file.getnframes())
        if width != 2 or not 0 < own_rate <= _SAMPLE_RATE_MAX:
            raise wave.Error
    except (wave.Error, EOFError, RuntimeError):
        raise BadRequest(
            "without ffmpeg, the server reads only 16-bit WAV. Send that, or install ffmpeg there"
        ) from None
    count = len(frames) // (2 * channels)
    wanted = count * rate // own_rate
    if not 0 < wanted <= _AUDIO_S_MAX * rate:
        return []
    samples = numpy.frombuffer(frames, "<i2", count * channels).reshape(count, channels)
    mono = samples.mean(axis=1, dtype=numpy.float32) / 32768
    if own_rate != rate:
        mono = numpy.fft.irfft(numpy.fft.rfft(mono), wanted) * (wanted / count)
    return mono.astype(numpy.float32)
