"""Reads from the user's text which libraries it imports before it does anything else.

Importing those first, in that order, is what a fresh process would do. The reading follows the
user's own imports, passes statements that affect no library, and notes literal settings.
It ends at the first other statement.
"""

import ast
import builtins
import copy
import importlib.util
import logging
import os
import re
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from typing import Any, NamedTuple

from hotdesk.base import python_source
from hotdesk.base.errors import UserError
from hotdesk.environments import libraries, sources
from hotdesk.worker.template._import_settings import Changes
from hotdesk.worker.template.boundary import no_op_blocks

# Matches calls with no side effects, which may come before the leading imports.
_READERS = re.compile(
    r"logging\.getLogger|os\.(getenv|environ\.get|getcwd|cpu_count|path\.\w+)|int|float|str"
    r"|(pathlib\.)?Path(\(__file__\)(\.parent)*\.(resolve|absolute))?"
)
_NEVER_TRUE = "TYPE_CHECKING", "typing.TYPE_CHECKING", "__name__ == '__main__'"


class Import(NamedTuple):
    module: str
    names: Sequence[str]  # As in `from module import names`.
    changes: Changes


class _End(Exception):
    pass


def imports(
    first: SourceFileLoader | None, modules: Sequence[str], changes: Changes
) -> Iterator[Import]:
    """Yields the leading imports of `first`, then of `modules`. Import each before the next."""
    reading = _Reading(changes)
    try:
        if first:
            yield from reading.read_file(first.name, first.path)
        for module in modules:
            yield from reading.follow(module, ())
    # If the user's code is at fault, its real import will report that.
    except (_End, SyntaxError, ValueError, TypeError, ImportError, UserError, RecursionError):
        return


class _Reading:
    def __init__(self, changes: Changes) -> None:
        self._changes = copy.deepcopy(changes)
        self._read: set[str] = set()

    def follow(self, module: str, names: Sequence[str]) -> Iterator[Import]:
        parts, path = module.split("."), None
        for count in range(1, len(parts) + 1):
            name = ".".join(parts[:count])
            if libraries.is_preloadable(name):
                yield Import(name, (), self._changes)
            if name in sys.modules:
                path = getattr(sys.modules[name], "__path__", ())
            else:
                path = yield from self._read_module(_find(name, path))
        for name in names:
            member = f"{module}.{name}"
            if libraries.is_preloadable(member):
                yield Import(module, [name], self._changes)
            elif member not in sys.modules and (found := _find(member, path)):
                yield from self._read_module(found)

    def _read_module(self, found: ModuleSpec | None) -> Any:
        """Yields the module's leading imports, and returns its folders if it is a package."""
        if found and type(found.loader) is SourceFileLoader:
            yield from self.read_file(found.name, found.loader.path)
        elif not found or found.origin:
            raise _End
        return found.submodule_search_locations or ()

    def read_file(self, name: str, path: str) -> Iterator[Import]:
        if path in self._read:
            return
        self._read.add(path)
        package = name if os.path.basename(path) == "__init__.py" else name.rpartition(".")[0]
        yield from self._read_block(python_source.parse(sources.text_of(path)).body, package)

    def _read_block(self, statements: list[ast.stmt], package: str) -> Iterator[Import]:
        for statement in statements:
            match statement:
                case ast.With(items=[item], body=body) if ast.unparse(item) in no_op_blocks:
                    yield from self._read_block(body, package)
                case ast.Import(names=aliases):
                    for alias in aliases:
                        yield from self.follow(alias.name, ())
                case ast.ImportFrom(module=module, names=aliases, level=level):
                    full = importlib.util.resolve_name("." * level + (module or ""), package)
                    yield from self.follow(full, [alias.name for alias in aliases])
                case ast.Assign(targets=[ast.Subscript(value=mapping, slice=key)], value=value):
                    if ast.unparse(mapping) != "os.environ":
                        raise _End
                    self._set(ast.literal_eval(key), ast.literal_eval(value))
                case ast.Expr(value=ast.Call(func=function, args=given, keywords=named)):
                    options = {str(each.arg): _value(each.value) for each in named}
                    self._call(ast.unparse(function), list(map(_value, given)), options)
                case _ if not _is_inert(statement):
                    raise _End

    def _set(self, name: object, value: object) -> None:
        if not (isinstance(name, str) and isinstance(value, str)):
            raise _End
        self._changes.setdefault("env", {})[name] = value

    def _call(self, function: str, given: list[Any], options: dict[str, Any]) -> None:
        match function, given:
            case "os.environ.setdefault", [str(name), value]:
                if {**os.environ, **self._changes.get("env", {})}.get(name) is None:
                    self._set(name, value)
            case "os.environ.update", [] | [dict()]:
                for name, value in dict(*given, **options).items():
                    self._set(name, value)
            case "warnings.filterwarnings", ["ignore", *_]:
                self._ignore(*given[1:], **options)
            case "warnings.simplefilter", ["ignore", *rest]:
                self._ignore("", *rest, **options)
            case "logging.basicConfig", [] if "force" not in options:
                if "log" not in self._changes and not logging.root.handlers:
                    level = options.get("level", logging.root.level)
                    level = logging.getLevelName(level) if isinstance(level, str) else level
                    self._changes["log"] = [int(level), 1]
            case _:
                raise _End

    def _ignore(self, message: str = "", category: Any = Warning, module: str = "") -> None:
        if not (isinstance(category, type) and issubclass(category, Warning)):
            raise _End
        added = ["ignore", message, category.__name__, module, 0]
        self._changes.setdefault("filters", []).append(added)


def _find(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    """Finds a module without importing its parent."""
    if path is None:
        return importlib.util.find_spec(name)
    found = PathFinder.find_spec(name.rpartition(".")[2], list(path))
    if found:
        found.name = name
    return found


def _value(node: ast.expr) -> Any:
    match node:
        case ast.Name(id=name) if name.endswith("Warning") and hasattr(builtins, name):
            return getattr(builtins, name)
        case ast.Attribute(value=ast.Name(id="logging"), attr=name) if name.isupper():
            return getattr(logging, name, None)
    return ast.literal_eval(node)


def _is_inert(statement: ast.stmt) -> bool:
    match statement:
        case ast.Expr(value=ast.Constant()) | ast.Pass():
            return True
        case ast.Assign(targets=[ast.Name()]) | ast.AnnAssign(target=ast.Name()):
            return _only_reads(statement)
        case ast.FunctionDef(decorator_list=[]) | ast.AsyncFunctionDef(decorator_list=[]):
            return _only_reads(statement.args)
        case ast.ClassDef(decorator_list=[], bases=[], keywords=[]):
            return all(map(_is_inert, statement.body))
        case ast.If(orelse=[]):
            return ast.unparse(statement.test) in _NEVER_TRUE
    return False


def _only_reads(tree: ast.AST) -> bool:
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
    return all(_READERS.fullmatch(ast.unparse(call.func)) for call in calls)
