"""BentoML reads its own files, and is strict about how they were saved.

Its complaints name neither the cause nor always the file, so we find what it would trip over first.
"""

import sys

import yaml

from hotdesk.base.errors import UserError
from hotdesk.config import config_file, files


def check_configuration(path: str) -> None:
    _check_yaml(path, _read(path, "utf-8", "utf-8-sig", "utf-16"))


def check_build_file(path: str) -> None:
    if path.endswith(".toml"):
        _check_toml(path, _read(path, "utf-8"))
    else:
        _check_yaml(path, _read(path, "utf-8", "utf-8-sig"))


def _read(path: str, *encodings: str) -> str:
    content = files.read_bounded(
        path, config_file.FILE_BYTES_MAX, kind="a config file", remedy="Shorten it"
    )
    if (encoding := files.encoding_of(content)) not in encodings:
        how = "with a byte-order mark" if encoding == "utf-8-sig" else f"as {encoding[:6].upper()}"
        raise UserError(
            f"{path} was saved {how}, which BentoML cannot read. Save it as plain UTF-8"
        )
    config_file.decode(content, path)  # It refuses what is not text.
    if content.endswith(b"\x1a"):
        raise UserError(f"{path} ends with a Ctrl-Z, which BentoML cannot read. Remove it")
    return content.decode(encoding)


def _check_yaml(path: str, text: str) -> None:
    config_file.read(path)  # It explains every mistake but a tab, which the standard allows.
    try:
        yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = "a tab. Use spaces" if "\\t" in str(error.problem) else f"this: {error.problem}"
        raise UserError(f"{path}:{line}: BentoML cannot read {problem}") from None


def _check_toml(path: str, text: str) -> None:
    if sys.version_info >= (3, 11):
        import tomllib

        try:
            tomllib.loads(text)
        except tomllib.TOMLDecodeError as error:
            raise UserError(f"{path} is not valid TOML: {error}. Correct it") from None
