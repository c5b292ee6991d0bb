"""Reads the user's Python files without running them. Python's own parser decodes the bytes."""

import ast
import warnings
from collections.abc import Iterator
from modulefinder import ModuleFinder
from opcode import opmap
from types import CodeType


def read(path: str | None, *, containing: str = "") -> ast.Module:
    """Parses a file. The tree is empty if the file is absent, or lacks the word `containing`.

    That word only saves time: most files can be ruled out without being parsed.
    """
    try:
        with open(path or "", "rb") as file:
            text = file.read()
    except OSError:
        text = b""
    return parse(text if containing.encode() in text else b"")


def parse(text: bytes) -> ast.Module:
    """Returns an empty tree for invalid source. Importing it reports the errors and warnings."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(text)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return ast.parse("")


def imported_names(tree: ast.Module) -> Iterator[str]:
    """Yields the dotted name of all that is imported, at any depth: `from .a import b` is .a.b."""
    nodes: list[ast.AST] = [tree]
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            prefix = "." * node.level + (f"{node.module}." if node.module else "")
            yield from (prefix + alias.name for alias in node.names)
        else:  # Skip expressions, which cannot hold an import. That is much faster.
            nodes += (each for each in ast.iter_child_nodes(node) if not isinstance(each, ast.expr))


def compiled_imports(code: CodeType) -> Iterator[str]:
    """Like `imported_names`, but reads bytecode, in a tenth of the time of a second parse."""
    has_import = opmap["IMPORT_NAME"] in code.co_code[::2]
    for kind, arguments in ModuleFinder().scan_opcodes(code) if has_import else ():
        if kind != "store":
            *level, names, module = arguments
            prefix = "." * sum(level) + (f"{module}." if module else "")
            yield from (prefix + name for name in names) if names else [module]
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from compiled_imports(inner)


def dotted_name(node: ast.AST) -> str:
    """Returns "a.b" for `a.b` or `a.b(...)`, and "" for a node that is no name."""
    match node:
        case ast.Name(name):
            return name
        case ast.Attribute(owner, name):
            return f"{dotted_name(owner)}.{name}"
        case ast.Call(function):
            return dotted_name(function)
    return ""


def decorators(tree: ast.Module) -> set[str]:
    used = (each for node in ast.walk(tree) for each in getattr(node, "decorator_list", ()))
    return set(map(dotted_name, used))


def calls(tree: ast.Module) -> set[str]:
    return {dotted_name(node) for node in ast.walk(tree) if isinstance(node, ast.Call)}
