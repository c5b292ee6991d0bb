"""From the handler's result to a response."""

import base64
import io
import sys
from typing import Any

import orjson
from starlette.responses import Response

from hotdesk.base.errors import UserError
from hotdesk.frameworks.huggingface.common import _media
from hotdesk.frameworks.huggingface.common._media import JSON, BadRequest

_TYPES = JSON, "image/png", "image/jpeg", "image/webp", "image/gif", "image/tiff", "image/bmp"
_ALIASES = {
    "*/*": JSON,
    "application/*": JSON,
    "image/*": "image/png",
    "image/x-image": "image/png",
    "image/jpg": "image/jpeg",
}


def accepted_types(headers: list[str]) -> list[str]:
    """What the client takes and we can send, best first. Asked before the model does any work."""
    accept = ",".join(headers).strip() or "*/*"
    weights: dict[str, float] = {}
    for name, parameters in map(_media.parse, accept.split(",")):
        try:
            weight = float(parameters.get("q", 1))
        except ValueError:
            weight = 1
        if weight > 0 and (media_type := _ALIASES.get(name, name)) in _TYPES:
            weights[media_type] = max(weight, weights.get(media_type, 0))
    if not weights:
        raise BadRequest(f"Accept: {accept[:200]} is not supported. Ask for {', '.join(_TYPES)}")
    return sorted(weights, key=lambda media_type: -weights[media_type])


def encode(result: object, accepted: list[str]) -> Response:
    if accepted[0] != JSON and _is_a(result, "PIL.Image", "Image"):
        return Response(_encode_image(result, accepted[0]), media_type=accepted[0])
    if JSON not in accepted:
        raise BadRequest(
            f"the handler returned a {type(result).__name__}, and only a PIL image can be sent as "
            f"{accepted[0]}. Ask for {JSON}"
        )
    try:
        body = orjson.dumps(result, _simplify, orjson.OPT_SERIALIZE_NUMPY)
    except TypeError as error:
        raise UserError(
            f"the handler's result cannot be sent as JSON: {error}. Return lists, dicts with "
            "string keys, numbers, strings, numpy arrays or PIL images"
        ) from None
    return Response(body, media_type=JSON)


def _is_a(value: object, module: str, class_name: str) -> bool:
    """Imports nothing: a library that is not loaded has made no value."""
    return isinstance(value, getattr(sys.modules.get(module), class_name, ()))


def _simplify(value: Any) -> object:
    if _is_a(value, "PIL.Image", "Image"):
        return base64.b64encode(_encode_image(value, "image/png")).decode()
    # orjson leaves the arrays to us that are not contiguous, or not of numbers.
    if _is_a(value, "numpy", "ndarray"):
        return value.tolist()
    raise TypeError(f"Type is not JSON serializable: {type(value).__name__}")


def _encode_image(image: Any, media_type: str) -> bytes:
    if media_type == "image/jpeg" and image.mode in ("RGBA", "LA", "P"):
        image = image.convert("RGB")  # JPEG has neither transparency nor a palette.
    file = io.BytesIO()
    image.save(file, format=media_type.removeprefix("image/"))
    return file.getvalue()
