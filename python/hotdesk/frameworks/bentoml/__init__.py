"""BentoML: the user's own `bentoml` package, with our server and our dispatch in place of its own.

Its decorators, codecs, error replies and model store stay as they are. `_private.py` is the one
file that knows any of its private names.
"""

from typing import Any

from hotdesk import spec
from hotdesk.frameworks.bentoml.common import _source
from hotdesk.frameworks.bentoml.common._source import recognises
from hotdesk.spec.adapter import Code

__all__ = ["import_module", "load", "read", "recognises", "template_for"]


def template_for(target: spec.Target) -> spec.Template:
    return _source.find(target).guess()


def read(target: spec.Target) -> spec.Manifest:
    source = _source.find(target)
    app = spec.AppManifest(name=target.name or source.name, template=source.guess())
    return spec.Manifest(apps=[app], http=spec.Http(host=source.host, port=source.port))


def import_module(code: dict[str, Any]) -> None:
    from hotdesk.frameworks.bentoml import _loading

    _loading.import_service(_source.Source(**code))


def load(code: dict[str, Any]) -> Code:
    from hotdesk.frameworks.bentoml import _loading

    return _loading.load(_source.Source(**code))
