"""Any ASGI app, as `module:attribute`: Starlette, FastAPI, Django, Quart, Litestar or by hand."""

import dataclasses
from typing import Any

from hotdesk.worker import importing, spec
from hotdesk.worker.adapter import Code


def template_for(target: spec.Target) -> spec.Template:
    return spec.Template(framework="asgi", code=dataclasses.asdict(target))


def read(target: spec.Target) -> spec.Outline:
    importing.split(target.text)
    app = spec.AppOutline(name=target.name or "default", template=template_for(target))
    return spec.Outline(apps=[app])


def load(code: dict[str, Any]) -> Code:
    from hotdesk.frameworks.asgi._code import AsgiCode

    return AsgiCode(spec.Target(**code))
