"""Any ASGI app, as `module:attribute`: Starlette, FastAPI, Django, Quart, Litestar or by hand."""

import dataclasses

from hotdesk import spec
from hotdesk.base import importing

TARGETS = "an ASGI app, as module:attribute"


def recognises(target: spec.Target) -> bool:
    return importing.looks_like_import_path(target.text)


def template_for(target: spec.Target) -> spec.Template:
    module = repr((target.app_dir, importing.split(target.text)[0]))
    return spec.Template(framework="asgi", code=dataclasses.asdict(target), module=module)


def read(target: spec.Target) -> spec.Manifest:
    app = spec.AppManifest(name=target.name or "default", template=template_for(target))
    return spec.Manifest(apps=[app])
