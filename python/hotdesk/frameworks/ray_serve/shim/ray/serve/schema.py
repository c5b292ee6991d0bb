"""The parts of the config file's schema that code uses too."""

import enum
from typing import Any, ClassVar

from hotdesk.frameworks.ray_serve._context import ReplicaRank
from hotdesk.worker.checks import Settings

__all__ = ["EncodingType", "LoggingConfig", "ReplicaRank"]


class EncodingType(str, enum.Enum):
    TEXT = "TEXT"
    JSON = "JSON"


class LoggingConfig(Settings):
    DEFAULTS: ClassVar[dict[str, Any]] = {
        "encoding": "TEXT",
        "log_level": "INFO",
        "logs_dir": None,
        "enable_access_log": True,
        "additional_log_standard_attrs": (),
    }
