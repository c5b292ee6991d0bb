"""The `ray.serve` logger, with Ray's layout of a line and its names for JSON fields."""

import json
import logging
import os
from typing import Any, Literal

from hotdesk.base import output
from hotdesk.base.errors import UserError
from hotdesk.frameworks.ray_serve.api._context import ReplicaContext
from hotdesk.frameworks.ray_serve.config import _options
from hotdesk.frameworks.ray_serve.config._plan import Options
from hotdesk.worker import consumers, requests

_FILE_BYTES_MAX = 512 << 20
_OLD_FILES_MAX = 5

_JSON_ATTRIBUTES = "levelname", "asctime", "message", "filename", "lineno", "process"


_logger = logging.getLogger("ray.serve")


class _TextFormatter(logging.Formatter):
    """Formats Ray's text line by joining, so a % in a name or request id is not interpreted."""

    def __init__(self, who: list[str], attributes: list[str]) -> None:
        super().__init__()
        self._who, self._attributes = who, attributes

    def formatMessage(self, record: logging.LogRecord) -> str:
        record.asctime = self.formatTime(record)
        more = [str(getattr(record, name, None)) for name in self._attributes]
        parts = record.levelname, record.asctime, *self._who, requests.current_id(), *more
        return f"{' '.join(filter(None, parts))} -- {record.message}"


class _JsonFormatter(logging.Formatter):
    def __init__(self, who: dict[str, str], attributes: list[str]) -> None:
        super().__init__()
        self._who, self._attributes = who, [*_JSON_ATTRIBUTES, *attributes]

    def format(self, record: logging.LogRecord) -> str:
        record.message, record.asctime = record.getMessage(), self.formatTime(record)
        line: dict[str, Any] = {name: getattr(record, name, None) for name in self._attributes}
        if record.exc_info:
            line["exc_text"] = self.formatException(record.exc_info)
        for name, value in vars(record).items():
            if name not in _options.LOG_RECORD_ATTRIBUTES:  # Given as `extra`.
                line[name] = value
        line.update(self._who, timestamp_ns=int(record.created * 1e9))
        if request_id := requests.current_id():
            line["request_id"] = request_id
        return json.dumps(line, default=str, skipkeys=True, ensure_ascii=False)


# A formatter for each consumer: a process's replicas share the logger, but log their own names.
_formatters: dict[int, logging.Formatter] = {0: _TextFormatter([], [])}


class _StderrHandler(logging.StreamHandler):  # type: ignore[type-arg]
    def format(self, record: logging.LogRecord) -> str:
        return _formatters[consumers.index()].format(record)

    def emit(self, record: logging.LogRecord) -> None:
        with output.already_prefixed():
            super().emit(record)


def access_log(config: Options) -> Literal["text", "json", "off"]:
    """Returns the core's access log format. Off above INFO, the level that Ray logs it at."""
    level = _options.LOG_LEVELS[config.get("log_level", "INFO")]
    if not config.get("enable_access_log", True) or level > logging.INFO:
        return "off"
    return "json" if _is_json(config) else "text"


def start() -> None:
    """Sets up the logger for the import, before any replica has a name."""
    _logger.addHandler(_StderrHandler())
    _logger.setLevel(logging.INFO)
    _logger.propagate = False


def configure(config: Options, context: ReplicaContext) -> None:
    """Sets up a replica's logging. The user's own handlers stay, and their level if none is set."""
    component, replica = f"{context.app_name}_{context.deployment}", context.replica_tag
    attributes = config.get("additional_log_standard_attrs", [])
    formatter: logging.Formatter = _TextFormatter([component, replica], attributes)
    if _is_json(config):
        who = {"application": context.app_name, "deployment": context.deployment}
        formatter = _JsonFormatter({**who, "replica": replica}, attributes)
    consumer = consumers.index()
    _formatters[consumer] = formatter
    if "log_level" in config:
        _logger.setLevel(config["log_level"])
    if folder := config.get("logs_dir"):
        handler = _open_file(folder, f"replica_{component}_{replica}.log".replace("/", "_"))
        handler.setFormatter(formatter)
        handler.addFilter(lambda _: consumers.index() == consumer)
        _logger.addHandler(handler)


def _is_json(config: Options) -> bool:
    encoding = config.get("encoding", os.environ.get("RAY_SERVE_LOG_ENCODING"))
    return output.IS_JSON or encoding == "JSON"


def _open_file(folder: str, name: str) -> logging.Handler:
    from logging.handlers import RotatingFileHandler  # It imports much that few apps need.

    try:
        os.makedirs(folder, exist_ok=True)
        return RotatingFileHandler(
            os.path.join(folder, name),
            maxBytes=_FILE_BYTES_MAX,
            backupCount=_OLD_FILES_MAX,
            encoding="utf-8",
        )
    except OSError as error:
        raise UserError(
            f"cannot write logs in {folder}: {error.strerror}. Choose another logs_dir"
        ) from None
