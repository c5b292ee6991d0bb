"""`hotdesk run script.py` and `hotdesk run -m MODULE`. Private to hotdesk.

The script runs once, in the process that the user started, so that its streams, signals and exit
status are what they would be under `python`. Its framework's adapter turns its calls into those of
`server`, which starts a server as a child when one is first needed.
"""

import json
import os
from dataclasses import asdict, dataclass

from hotdesk import spec

_VARIABLE = "_HOTDESK_INVOCATION"
_MANIFEST_VARIABLE = "_HOTDESK_MANIFEST"


@dataclass(frozen=True, kw_only=True)
class Invocation:
    """How the script was started. Its child processes, such as pytest's workers, see it too."""

    command: str  # run, check or deploy
    flags: list[str]  # hotdesk's own flags, already checked by the C command line.
    name: str  # The script's file or module.

    def flag(self, name: str) -> str | None:
        """Returns the last value given as `name VALUE` or `name=VALUE`."""
        split = (word.split("=", 1) if word.startswith("--") else [word] for word in self.flags)
        words = [part for parts in split for part in parts]
        values = [words[at + 1] for at, word in enumerate(words) if word == name]
        return values[-1] if values else None

    def publish(self) -> None:
        os.environ[_VARIABLE] = json.dumps(asdict(self))


def invocation() -> Invocation | None:
    """Returns how the script was started, or None in a server's processes."""
    text = os.environ.get(_VARIABLE)
    return Invocation(**json.loads(text)) if text else None


def environment_for_server(target: str, manifest: spec.Manifest) -> dict[str, str]:
    """Returns the environment of a child server that is to read `target` as `manifest`."""
    env = {name: value for name, value in os.environ.items() if name != _VARIABLE}
    given = json.dumps({target: asdict(manifest)})
    return {**env, _MANIFEST_VARIABLE: given, "_HOTDESK_PARENT": str(os.getpid())}


def manifest_for(target: str) -> spec.Manifest | None:
    """Returns the manifest that `environment_for_server` gave this reader, if any."""
    if not (given := json.loads(os.environ.get(_MANIFEST_VARIABLE, "{}")).get(target)):
        return None
    apps = [
        spec.AppManifest(name=app["name"], template=spec.Template(**app["template"]))
        for app in given["apps"]
    ]
    return spec.Manifest(apps=apps, http=spec.Http(**given["http"]))
