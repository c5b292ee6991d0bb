"""BentoML: the user's own `bentoml` package, with our server and our dispatch in place of its own.

Its decorators, codecs, error replies and model store stay as they are. `_private.py` is the one
file that knows any of its private names.
"""

from hotdesk import spec
from hotdesk.frameworks.bentoml.common import _source

TARGETS = "a BentoML service: its folder, file, module:attribute, bentofile, configuration or tag"

recognises = _source.recognises


def read(target: spec.Target) -> spec.Manifest:
    source = _source.find(target)
    app = spec.AppManifest(name=target.name or source.name, template=source.guess())
    return spec.Manifest(apps=[app], http=spec.Http(host=source.host, port=source.port))
