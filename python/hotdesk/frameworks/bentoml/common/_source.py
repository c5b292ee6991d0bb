"""Finds the service that a target names, without importing BentoML or the user's code."""

import ast
import contextlib
import os
import re
from dataclasses import asdict, dataclass
from typing import Any

from hotdesk import spec
from hotdesk.base import files, importing, python_source
from hotdesk.base.errors import UserError

DEFAULT_PORT = 3000
BUILD_FILES = "bento.yaml", "bentofile.yaml", "bentofile.yml"
_CONFIG_KEYS = {"api_server", "runners", "services"}


@dataclass(frozen=True, kw_only=True)
class Source:
    """A service's location. The reader process passes it on in `spec.Template.code`."""

    identifier: str  # The argument that `bentoml serve` would take.
    folder: str  # BentoML's --working-dir, as an absolute path.
    arguments: dict[str, Any]  # BentoML's --arg values.
    config_path: str | None  # Absolute.
    name: str
    route_prefix: str
    host: str | None
    port: int

    def template(self, **fields: Any) -> spec.Template:
        module = repr((self.identifier, self.folder, self.arguments, self.config_path))
        return spec.Template(framework="bentoml", code=asdict(self), module=module, **fields)

    def guess(self) -> spec.Template:
        workers = _option_in_code(self.identifier, self.folder, "workers")
        is_count = isinstance(workers, int) and 1 <= workers <= spec.REPLICAS_MAX
        return self.template(replicas=int(workers) if is_count else 1)


def recognises(target: spec.Target) -> bool:
    """Whether the target is a BentoML service. For a module, `load` corrects a wrong guess."""
    text = target.text
    if os.path.isdir(text):
        if os.path.isfile(os.path.join(text, "handler.py")) or not _is_project(text):
            return False
        is_model = os.path.isfile(os.path.join(text, "config.json"))
        return not is_model or _parse_if_bentoml(os.path.join(text, "service.py")) is not None
    if text.lower().endswith((".yaml", ".yml")):
        return _is_build_file(text) or (os.path.isfile(text) and _is_configuration(text))
    if path := _file_of(text, target.app_dir):
        tree = None if os.path.basename(text) == "handler.py" else _parse_if_bentoml(path)
        return tree is not None and _defines_service(tree)
    return _store_of(text) is not None


def _parse_if_bentoml(path: str) -> ast.Module | None:
    tree = python_source.read(path, containing="bentoml")
    names = python_source.imported_names(tree)
    return tree if any("bentoml" in name.split(".") for name in names) else None


def _defines_service(tree: ast.Module) -> bool:
    calls = python_source.calls(tree)
    is_decorated = any(f".{name}".endswith(".service") for name in python_source.decorators(tree))
    is_constructed = any(f".{name}".endswith(".Service") for name in calls)
    return is_decorated or is_constructed or "bentoml.service" in calls


def _is_configuration(path: str) -> bool:
    from hotdesk.config import config_file  # It imports yaml, which is slow.

    documents = config_file.read(path)
    return any(isinstance(each, dict) and each.keys() & _CONFIG_KEYS for each in documents)


def find(target: spec.Target) -> Source:
    from hotdesk.frameworks.bentoml.common import _config  # It imports yaml, which is slow.

    text, config_path = target.text, None
    if text.lower().endswith((".yaml", ".yml")):
        config_path = None if _is_build_file(text) else os.path.abspath(text)
        text = target.app_dir if config_path and target.has_app_dir else os.path.dirname(text)
        if not _is_project(text := os.path.abspath(text)):
            raise UserError(
                f"{target.text} configures a BentoML service, but {text} has no service.py or "
                "bentofile.yaml. Give --app-dir, or name the service and set BENTOML_CONFIG"
            )
    identifier, folder = _locate(text, target.app_dir)
    config_path = config_path or _config.find(folder)
    _config.refuse_tls(config_path)
    host, port = _config.address(config_path)
    # The port is bound before any import, so only a literal `http={"port": N}` can choose it.
    with contextlib.suppress(ValueError, TypeError, LookupError):
        port = port or int(_option_in_code(identifier, folder, "http")["port"])
    name = os.path.basename(identifier).partition(":")[0].removesuffix(".py")
    return Source(
        identifier=identifier,
        folder=folder,
        arguments=target.arguments,
        config_path=config_path,
        name=(os.path.basename(folder) if name == "service" else name) or "default",
        route_prefix=target.route_prefix or "/",
        host=host,
        port=port or DEFAULT_PORT,
    )


def _locate(text: str, app_dir: str) -> tuple[str, str]:
    """Returns the identifier, and the folder that it is imported from."""
    if os.path.isdir(text):
        folder = os.path.realpath(text)
        return folder if build_file_in(folder) else "service.py", folder
    folder = os.path.realpath(app_dir)
    module, colon, attribute = text.partition(":")
    if module.endswith(".py") and (path := _file_of(text, app_dir)):
        if os.path.commonpath([folder, path := os.path.realpath(path)]) != folder:
            folder = os.path.dirname(path)
        text = os.path.relpath(path, folder) + colon + attribute
    elif not _file_of(text, app_dir):
        text = _pin(text)
    return text, folder


def _is_build_file(path: str) -> bool:
    return os.path.basename(path) in BUILD_FILES and os.path.isfile(path)


def build_file_in(folder: str) -> str | None:
    for name in BUILD_FILES:
        if os.path.isfile(path := os.path.join(folder, name)):
            return path
    path = os.path.join(folder, "pyproject.toml")
    return path if "[tool.bentoml" in files.read_text(path) else None


def _is_project(folder: str) -> bool:
    return bool(build_file_in(folder)) or os.path.isfile(os.path.join(folder, "service.py"))


def _store_of(tag: str) -> str | None:
    """Returns the folder that has every build of a bento, or None if there is no such bento."""
    home = os.path.expanduser(os.path.expandvars(os.environ.get("BENTOML_HOME", "~/bentoml")))
    found = re.fullmatch(r"(\w[\w.-]*)(:[\w.-]+)?", tag)
    folder = found and os.path.join(home, "bentos", found[1].lower())
    return folder if folder and os.path.isdir(folder) else None


def _pin(tag: str) -> str:
    """Resolves `latest`, so that all replicas run one build and an update sees a newer one."""
    name, _, version = tag.partition(":")
    if version in ("", "latest") and (store := _store_of(tag)):
        version = files.read_text(os.path.join(store, "latest")).strip()
    return f"{name}:{version}" if version else tag


def _file_of(identifier: str, folder: str) -> str | None:
    module = identifier.partition(":")[0]
    if module.endswith(".py"):
        return next(filter(os.path.isfile, (os.path.join(folder, module), module)), None)
    return importing.find_file(module, folder)


def _option_in_code(identifier: str, folder: str, name: str) -> Any:
    """Returns an argument of the service's decorator, or None unless it is a literal."""
    path = _file_of("service.py" if identifier == folder else identifier, folder)
    with contextlib.suppress(ValueError, TypeError, LookupError, RecursionError):
        body = python_source.read(path, containing=name).body
        classes = [node for node in body if isinstance(node, ast.ClassDef) and node.decorator_list]
        named = [node for node in classes if node.name == identifier.partition(":")[2]]
        # If no class is named, take the last: a service is defined after its dependencies.
        for decorator in (named or classes)[-1].decorator_list:
            for keyword in getattr(decorator, "keywords", ()):
                if keyword.arg == name:
                    return ast.literal_eval(keyword.value)
    return None
