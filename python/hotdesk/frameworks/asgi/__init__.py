"""Any ASGI app, as `module:attribute`: Starlette, FastAPI, Django, Quart, Litestar or by hand."""

import dataclasses
from typing import Any

from hotdesk import spec
from hotdesk.base import importing
from hotdesk.spec.adapter import Code

TARGETS = "an ASGI app, as module:attribute"


def recognises(target: spec.Target) -> bool:
    return importing.looks_like_import_path(target.text)


def template_for(target: spec.Target) -> spec.Template:
    module = repr((target.app_dir, importing.split(target.text)[0]))
    return spec.Template(framework="asgi", code=dataclasses.asdict(target), module=module)


def read(target: spec.Target) -> spec.Manifest:
    app = spec.AppManifest(name=target.name or "default", template=template_for(target))
    return spec.Manifest(apps=[app])


def import_module(code: dict[str, Any]) -> None:
    importing.import_module(code["text"], code["app_dir"])


def load(code: dict[str, Any]) -> Code:
    from hotdesk.frameworks.asgi._code import AsgiCode

    return AsgiCode(spec.Target(**code))
