"""`hotdesk.yaml`: apps of any framework on one machine, with hotdesk's own settings.

Each app's own adapter reads its target, and `reading` joins their manifests into one. The file's
settings are checked against the core's table, and go into the manifest for the core to apply.
"""

import os

from hotdesk.base.errors import UserError

NAMES = "hotdesk.yaml", "hotdesk.yml"


def find(target: str) -> str | None:
    """Returns the file's path, if the target is a hotdesk.yaml or a folder that has one."""
    if os.path.isdir(target):
        paths = [path for name in NAMES if os.path.isfile(path := os.path.join(target, name))]
        if len(paths) > 1:
            raise UserError(f"{target} has both {' and '.join(NAMES)}. Remove one, or name one")
        return paths[0] if paths else None
    if not os.path.isfile(target) or target.endswith(".py"):
        return None
    return target if os.path.basename(target).lower() in NAMES or _has_apps(target) else None


def _has_apps(path: str) -> bool:
    from hotdesk.config import config_file  # It imports yaml, which is slow.

    return any(
        isinstance(document, dict) and "apps" in document and "applications" not in document
        for document in config_file.read(path)
    )
