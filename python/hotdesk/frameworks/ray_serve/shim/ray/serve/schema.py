"""The parts of the config file's schema that code uses too, and those of `serve.status()`."""

import enum
import sys
from typing import Any

from hotdesk.config.checks import OptionsModel
from hotdesk.frameworks.ray_serve.api._context import ReplicaRank


class EncodingType(str, enum.Enum):
    TEXT = "TEXT"
    JSON = "JSON"


class LoggingConfig(OptionsModel):
    encoding = "TEXT"
    log_level = "INFO"
    logs_dir = None
    enable_access_log = True
    additional_log_standard_attrs = ()


def __getattr__(name: str) -> Any:
    """Imports the classes of `serve.status()` on use, since they take milliseconds to define."""
    if name.endswith(("Status", "StatusOverview", "StatusTrigger", "State")):
        from hotdesk.frameworks.ray_serve.control import _status

        if hasattr(_status, name):
            return getattr(_status, name)
    raise AttributeError(
        f"module {__name__!r} has no attribute {name!r}", name=name, obj=sys.modules[__name__]
    )
