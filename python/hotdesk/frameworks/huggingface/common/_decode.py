"""From a request to the dict that the handler is called with."""

import base64
import codecs
import io
import re
from typing import Any

import orjson
from starlette.requests import Request

from hotdesk.frameworks.huggingface.common import _container, _media
from hotdesk.frameworks.huggingface.common._media import JSON, BadRequest

_AUDIO_TASKS = "automatic-speech-recognition", "audio-classification"

# What clients send when no type was chosen: InferenceClient for bytes, curl, and fetch().
_UNTYPED = "", "application/octet-stream", "application/x-www-form-urlencoded", "text/plain"
_SIGNATURES = {
    JSON: rb"(\xef\xbb\xbf)?\s{0,1024}\{",
    "image/*": rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*|BM....\0\0\0\0",
    "audio/*": rb"RIFF....WAVE|fLaC|OggS|ID3|\xff[\xe2-\xfb]|#!AMR|....ftypM4A|\x1aE\xdf\xa3",
}


def decode(request: Request, body: bytes, *, task: str | None) -> dict[str, Any]:
    media_type, _ = _media.parse(request.headers.get("content-type", ""))
    if media_type in _UNTYPED:
        matches = (kind for kind, start in _SIGNATURES.items() if re.match(start, body, re.DOTALL))
        media_type = next(matches, media_type)

    if media_type == JSON or media_type.endswith("+json"):
        data = _decode_json(body)
        if task in _AUDIO_TASKS and "parameters" in data:
            data["inputs"] = _decode_base64(data.get("inputs"), task)
    elif media_type.startswith("image/"):
        data = {"inputs": decode_image(body)}
    elif media_type.startswith("audio/"):
        data = {"inputs": body}
    else:
        problem = f"{media_type} is not supported" if media_type else "is missing"
        raise BadRequest(
            f"the Content-Type {problem}. "
            'Send application/json, as in {"inputs": "some text"}, image/* or audio/*'
        )

    if "parameters" not in data and request.query_params:
        data["parameters"] = {name: _typed(value) for name, value in request.query_params.items()}
    return data


def _decode_json(body: bytes) -> dict[str, Any]:
    try:
        data = orjson.loads(body.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        raise BadRequest(f"the body is not valid JSON in UTF-8: {error}") from None
    if not isinstance(data, dict) or not ("inputs" in data or "instances" in data):
        raise BadRequest('the body needs an "inputs" key, as in {"inputs": "some text"}')
    return data


def _decode_base64(inputs: Any, task: str) -> bytes:
    try:
        return base64.b64decode(inputs, validate=True)
    except (TypeError, ValueError) as error:
        raise BadRequest(f'for {task}, "inputs" must be audio in base64: {error}') from None


def decode_image(body: bytes) -> object:
    with _container.naming_missing_packages():
        from PIL import Image, UnidentifiedImageError

    Image.init()
    # Pillow reads EPS by running Ghostscript, which must not be given a stranger's bytes.
    formats = [name for name in Image.ID if name != "EPS"]
    try:
        return Image.open(io.BytesIO(body), formats=formats).convert("RGB")
    except UnidentifiedImageError:
        raise BadRequest("the body is not an image. Send the file's bytes as they are") from None
    except Exception as error:  # A damaged file can raise nearly anything.
        raise BadRequest(f"the image cannot be read: {error}") from None


def _typed(value: str) -> str | int | bool:
    """Only these are converted. Handlers are written to get 0.7 and -1 as strings."""
    if value.isdecimal():
        return int(value)
    return {"true": True, "false": False}.get(value, value)
