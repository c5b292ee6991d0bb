"""Imports the user's service, as a worker of `bentoml serve` would."""

import importlib.metadata
import os
import re
import sys
import traceback
from typing import Any

import yaml

from hotdesk import spec
from hotdesk.base import errors, importing, origins
from hotdesk.base.errors import UserError
from hotdesk.environments import sources
from hotdesk.frameworks.bentoml.common import _config
from hotdesk.frameworks.bentoml.common._source import BUILD_FILES, Source, build_file_in
from hotdesk.spec.adapter import Code, OtherFramework

_OLDEST, _NEWEST = (1, 0), (1, 4)
_PARSER_ERRORS = UnicodeDecodeError, yaml.YAMLError
_REMEDY = "Install a supported version, as with `pip install 'bentoml<1.5'`"

_imported: list[Any] = []  # The service, once it has been imported.


def import_module(code: dict[str, Any]) -> None:
    _import_service(Source(**code))


def load(code: dict[str, Any]) -> Code:
    service = _import_service(source := Source(**code))

    from hotdesk.frameworks.bentoml.common import _private

    if _private.is_class_service(service):
        from hotdesk.frameworks.bentoml._services import ServicesCode

        return ServicesCode(source, service)
    if _private.is_runners_service(service):
        from hotdesk.frameworks.bentoml.legacy._runners import RunnersCode

        return RunnersCode(source, service)
    raise _not_a_service(source)


def _import_service(source: Source) -> Any:
    if _imported:
        return _imported[0]
    version = _check_version()
    config = _config.read(source.config_path)
    _config.check_shape(config)
    os.environ["BENTOML_DO_NOT_TRACK"] = "True"
    os.environ.pop("BENTOML_CONFIG", None)
    if config and source.config_path:  # BentoML cannot read an empty file.
        os.environ["BENTOML_CONFIG"] = source.config_path
        sources.include_file(source.config_path)
    for name in *BUILD_FILES, "pyproject.toml":  # These choose the service and its arguments.
        sources.include_file(os.path.join(source.folder, name))
    os.chdir(source.folder)
    importing.users_folders.add(source.folder)
    importing.users_packages.add(re.split("[.:]", source.identifier)[0])

    try:
        _imported.append(_import(source, version))
    except Exception as error:
        _refuse_unreadable_file(error, source)
        if not type(error).__module__.startswith("bentoml."):
            raise
        _config.raise_if_about_config(config, error)
        raise _cause_of(error, source) from None
    return _imported[0]


def _import(source: Source, version: str) -> Any:
    try:
        from hotdesk.frameworks.bentoml.common import _private

        _private.prepare(source.arguments)
    except (ImportError, AttributeError) as error:
        if (name := error.name) and isinstance(error, ImportError) and "bentoml" not in name:
            raise UserError(f"BentoML {version} cannot be imported: {error}") from None
        raise UserError(f"hotdesk cannot drive BentoML {version}: {error}. {_REMEDY}") from None
    try:
        return _private.load(source.identifier, source.folder)
    except Exception:
        # BentoML fails on an attribute that is no service. Return it, for another adapter to try.
        module, _, attribute = source.identifier.partition(":")
        if attribute and (found := getattr(sys.modules.get(module), attribute, None)):
            return found
        raise


def _refuse_unreadable_file(error: BaseException | None, source: Source) -> None:
    """If BentoML failed to parse a file, raises an error that names it, as BentoML's may not."""
    build_path = build_file_in(source.folder) if source.identifier == source.folder else None
    paths = " or ".join(filter(None, (source.config_path, build_path)))
    while error and paths:
        is_parsers = isinstance(error, _PARSER_ERRORS) or type(error).__name__ == "TOMLDecodeError"
        frames = traceback.extract_tb(error.__traceback__)
        if is_parsers and not any(origins.is_users(frame.filename) for frame in frames):
            raise UserError(
                f"BentoML cannot read {paths}: {error}. Use spaces and no tabs, and save it as "
                "UTF-8 with no byte-order mark"
            ) from None
        error = error.__context__


def _check_version() -> str:
    try:
        version = importlib.metadata.version("bentoml")
    except importlib.metadata.PackageNotFoundError:
        raise UserError(
            f"a BentoML service needs the bentoml package, which {sys.executable} lacks. "
            "Install it where hotdesk is installed: `pip install bentoml`"
        ) from None
    release = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if release[:1] != _OLDEST[:1]:
        raise UserError(f"hotdesk cannot drive BentoML {version}, only 1.0 to 1.4. {_REMEDY}")
    if release > _NEWEST:
        errors.warn(f"BentoML {version} is newer than 1.4, the last that hotdesk was tested with")
    return version


def _cause_of(error: BaseException, source: Source) -> BaseException:
    """Returns the error to show. BentoML wraps a failed import in guesses, which hide its cause."""
    first = error
    while first.__context__ and not isinstance(first, ImportError):
        first = first.__context__
    module = source.identifier.partition(":")[0]
    if isinstance(first, ImportError) and not f"{module}.".startswith(f"{first.name}."):
        return first
    if type(error).__name__ in ("ImportServiceError", "BentoMLException"):
        return UserError(" ".join(str(error).split()))
    return error


def _not_a_service(source: Source) -> Exception:
    """Returns the exception to raise for a target that is not a BentoML service.

    A module:attribute goes to the ASGI adapter, as it may import BentoML just for the model store.
    """
    if ".py:" in source.identifier or source.identifier == source.folder:
        return UserError(f"{source.identifier} is not a BentoML service. Name one")
    target = spec.Target(
        text=source.identifier,
        arguments=source.arguments,
        app_dir=source.folder,
        name=source.name,
        route_prefix=source.route_prefix,
    )
    return OtherFramework("asgi", target)
