"""Decodes a request into the dict that a handler takes, and encodes the handler's result."""

import base64
import codecs
import io
import re
import sys
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from hotdesk.base.errors import HotdeskError, UserError
from hotdesk.frameworks.huggingface.common import _container

try:
    import orjson
except ImportError:
    from hotdesk.frameworks.huggingface.common import _no_orjson as orjson  # type: ignore[no-redef]

JSON = "application/json"

_AUDIO_TASKS = "automatic-speech-recognition", "audio-classification"

# Default Content-Types of InferenceClient (for bytes), curl and fetch(). We sniff such a body.
_UNTYPED = "", "application/octet-stream", "application/x-www-form-urlencoded", "text/plain"
_SIGNATURES = {
    JSON: rb"(\xef\xbb\xbf)?\s{0,1024}\{",
    "image/*": rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*|BM....\0\0\0\0",
    "audio/*": rb"RIFF....WAVE|fLaC|OggS|ID3|\xff[\xe2-\xfb]|#!AMR|....ftypM4A|\x1aE\xdf\xa3",
}

_REPLY_TYPES = JSON, "image/png", "image/jpeg", "image/webp", "image/gif", "image/tiff", "image/bmp"
_REPLY_ALIASES = {
    "*/*": JSON,
    "application/*": JSON,
    "image/*": "image/png",
    "image/x-image": "image/png",
    "image/jpg": "image/jpeg",
}


class BadRequest(HotdeskError):
    """A client's mistake. The reply gives the message, and the log gets no traceback."""


def _parse_media_type(header: str) -> tuple[str, dict[str, str]]:
    """Returns the type and the parameters of `Audio/WebM; codecs="opus"`, in lower case."""
    media_type, *parameters = header.lower().split(";")
    pairs = (parameter.partition("=") for parameter in parameters)
    return media_type.strip(), {name.strip(): value.strip(' \t"') for name, _, value in pairs}


def decode(request: Request, body: bytes, *, task: str | None) -> dict[str, Any]:
    media_type, _ = _parse_media_type(request.headers.get("content-type", ""))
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
        data["parameters"] = {
            name: _parse_query_value(value) for name, value in request.query_params.items()
        }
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
    # Pillow reads EPS by running Ghostscript, which must not get untrusted input.
    formats = [name for name in Image.ID if name != "EPS"]
    try:
        return Image.open(io.BytesIO(body), formats=formats).convert("RGB")
    except UnidentifiedImageError:
        raise BadRequest("the body is not an image. Send the file's bytes as they are") from None
    except Exception as error:  # A damaged file can raise nearly anything.
        raise BadRequest(f"the image cannot be read: {error}") from None


def _parse_query_value(value: str) -> str | int | bool:
    """Converts digits and booleans only. As on Inference Endpoints, 0.7 and -1 stay strings."""
    if value.isdecimal():
        return int(value)
    return {"true": True, "false": False}.get(value, value)


def accepted_types(request: Request) -> list[str]:
    """Returns the types in Accept that we can send, best first. Call it before the model runs."""
    accept = ",".join(request.headers.getlist("accept")).strip() or "*/*"
    weights: dict[str, float] = {}
    for name, parameters in map(_parse_media_type, accept.split(",")):
        try:
            weight = float(parameters.get("q", 1))
        except ValueError:
            weight = 1
        if weight > 0 and (media_type := _REPLY_ALIASES.get(name, name)) in _REPLY_TYPES:
            weights[media_type] = max(weight, weights.get(media_type, 0))
    if not weights:
        raise BadRequest(
            f"Accept: {accept[:200]} is not supported. Ask for {', '.join(_REPLY_TYPES)}"
        )
    return sorted(weights, key=lambda media_type: -weights[media_type])


def encode(result: object, accepted: list[str]) -> Response:
    if accepted[0] != JSON and is_instance(result, "PIL.Image", "Image"):
        return Response(_encode_image(result, accepted[0]), media_type=accepted[0])
    if JSON not in accepted:
        raise BadRequest(
            f"the handler returned a {type(result).__name__}, and only a PIL image can be sent as "
            f"{accepted[0]}. Ask for {JSON}"
        )
    try:
        return Response(to_json(result), media_type=JSON)
    except TypeError as error:
        raise UserError(
            f"the handler's result cannot be sent as JSON: {error}. Return lists, dicts with "
            "string keys, numbers, strings, numpy arrays or PIL images"
        ) from None


def to_json(value: object) -> bytes:
    return orjson.dumps(value, _simplify, orjson.OPT_SERIALIZE_NUMPY)


def is_instance(value: object, module: str, class_name: str) -> bool:
    """`isinstance` with no import: a library that is not loaded has made no value."""
    return isinstance(value, getattr(sys.modules.get(module), class_name, ()))


def _simplify(value: Any) -> object:
    if is_instance(value, "PIL.Image", "Image"):
        return base64.b64encode(_encode_image(value, "image/png")).decode()
    # orjson does not encode arrays that are not contiguous, or not numeric.
    if is_instance(value, "numpy", "ndarray"):
        return value.tolist()
    raise TypeError(f"Type is not JSON serializable: {type(value).__name__}")


def _encode_image(image: Any, media_type: str) -> bytes:
    if media_type == "image/jpeg" and image.mode in ("RGBA", "LA", "P"):
        image = image.convert("RGB")  # JPEG has neither transparency nor a palette.
    file = io.BytesIO()
    image.save(file, format=media_type.removeprefix("image/"))
    return file.getvalue()
