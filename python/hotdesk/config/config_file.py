"""YAML and JSON config files, read so that every later complaint can name its line.

Values are those of PyYAML's safe loader, which is what the frameworks use, except that a date
stays text and a repeated key is an error. Every mapping is a `Section`.
"""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import yaml

from hotdesk.base.errors import UserError
from hotdesk.config import files

FILE_BYTES_MAX = 1 << 20
DEPTH_MAX = 64
EXPANDED_CHARACTERS_MAX = 2 << 20  # With every alias written out.

_TAG = "tag:yaml.org,2002:"
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x84\x86-\x9f\ufffe\uffff]")
# Where YAML needs a plain space; text that is copied from a web page often has these.
_ODD_SPACE = re.compile(r"[ -]*(\w+:)?[\xa0\u3000]")
_ODD_SPACE_PROBLEM = "this line has a no-break or wide space. Use plain ones"
_ESCAPE = re.compile(r"\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|\\.")


@dataclass(frozen=True)
class _Source:
    """Where a text lies in its file."""

    path: str
    first_line: int = 1
    keeps_lines: bool = True  # False for text that a quoted string held.

    def line(self, index: int) -> int:
        return self.first_line + (index if self.keeps_lines else 0)


@dataclass(frozen=True)
class _Node:
    value: Any
    line: int
    scalar: yaml.ScalarEvent | None = None
    characters: int = 0  # These two count what aliases stand for.
    height: int = 0


class Section(dict[Any, Any]):
    """A mapping that remembers where it and its keys were written."""

    def __init__(self, path: str, line: int) -> None:
        self._path, self._line = path, line
        self._entries: dict[Any, tuple[int, _Node]] = {}

    def place(self, key: Any = None) -> str:
        """`file:line` of the key, or of the section if it has no such key."""
        return f"{self._path}:{self._entries[key][0] if key in self else self._line}"

    def error(self, key: Any, message: str) -> UserError:
        return UserError(f"{self.place(key)}: {message}")

    def spelling(self, key: Any) -> str | None:
        """A scalar as it was written, before YAML made 1.1 of `1.10` or False of `no`."""
        scalar = self._entries[key][1].scalar
        return None if scalar is None else str(scalar.value)

    def embedded(self, key: Any) -> list[Any]:
        """The documents in a string that is itself YAML, with the lines of this file."""
        node = self._entries[key][1]
        is_block = node.scalar is not None and node.scalar.style == "|"
        return _parse(self[key], _Source(self._path, node.line + is_block, is_block))

    def _put(self, key: Any, line: int, node: _Node) -> None:
        self[key], self._entries[key] = node.value, (line, node)


def read(path: str) -> list[Any]:
    """The file's documents, without the empty ones."""
    remedy = "Keep large data in a file that the app opens"
    content = files.read_bounded(path, FILE_BYTES_MAX, kind="a config file", remedy=remedy)
    return _parse(decode(content, path), _Source(path))


def refuse_repeats(claims: Iterable[tuple[Section, str, str]]) -> None:
    """Each is an app's section, a key, and a value that no other app may have for that key."""
    taken: dict[tuple[str, str], str] = {}
    for section, key, value in claims:
        if (key, value) in taken:
            raise section.error(
                key,
                f"the {key} {value!r} is taken by the app at {taken[key, value]}. "
                f"Give each app a {key} of its own",
            )
        taken[key, value] = section.place(key)


def plain(value: Any) -> Any:
    """A copy with dicts for sections, in which aliases share nothing."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list) else value


def decode(content: bytes, path: str) -> str:
    try:
        text = content.decode(files.encoding_of(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}:{line}: this is not UTF-8 text. Save the file as UTF-8") from None
    # DOS ends a file with Ctrl-Z.
    text = re.sub(r"\r\n?", "\n", text).rstrip("\x1a")
    if found := _UNPRINTABLE.search(text):
        line = text.count("\n", 0, found.start()) + 1
        raise UserError(
            f"{path}:{line}: YAML does not allow the character {found[0]!r}. Remove it, or check "
            "that this is a config file"
        )
    return text


def _parse(text: str, source: _Source) -> list[Any]:
    is_json = _is_json(text)
    if is_json:
        # YAML's escapes are JSON's, but for surrogate pairs.
        text = _ESCAPE.sub(lambda m: json.loads(f'"{m[0]}"') if len(m[0]) > 2 else m[0], text)
    # Only libyaml takes a tab between tokens, as the standard says to.
    events = yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    try:
        return _Builder(events, source, is_json).documents()
    except yaml.MarkedYAMLError as error:
        raise UserError(_describe(error, text, source)) from None


def _is_json(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict)
    except (ValueError, RecursionError):
        return False


def _describe(error: yaml.MarkedYAMLError, text: str, source: _Source) -> str:
    mark: Any = error.problem_mark
    lines = text.split("\n")[: mark.line + 1]
    number = mark.line
    if re.match(r" *\t", lines[-1]):
        problem = "this line is indented with a tab. YAML needs spaces"
    elif lines[-1].startswith("```"):
        problem = "this line is a Markdown fence. Remove it"
    elif odd := [index for index, line in enumerate(lines) if _ODD_SPACE.match(line)]:
        number, problem = odd[0], _ODD_SPACE_PROBLEM
    else:
        context = ""
        if error.context and error.context_mark:
            context = f" {error.context} that starts on line {source.line(error.context_mark.line)}"
        problem = f"this is not valid YAML: {error.problem}{context}. Check indentation and quotes"
    return f"{source.path}:{source.line(number)}: {problem}"


class _Builder:
    """Makes values of the parser's events. PyYAML's own has no limits and forgets lines."""

    def __init__(self, events: Iterator[Any], source: _Source, is_json: bool) -> None:
        self._events, self._source, self._is_json = events, source, is_json
        self._scalars = yaml.SafeLoader("")
        self._anchors: dict[str, _Node] = {}
        self._characters = 0

    def documents(self) -> list[Any]:
        found = [
            self._node(next(self._events), 0).value
            for event in self._events
            if isinstance(event, yaml.DocumentStartEvent)
        ]
        return [document for document in found if document is not None]

    def _error(self, line: int, message: str) -> UserError:
        return UserError(f"{self._source.path}:{line}: {message}")

    def _node(self, event: Any, depth: int) -> _Node:
        line = self._source.line(event.start_mark.line)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._error(
                    line, f"*{event.anchor} needs a finished &{event.anchor} above it"
                )
            node = self._anchors[event.anchor]
            self._count(line, node.characters, depth + node.height)
            return node
        before = self._characters
        if isinstance(event, yaml.ScalarEvent):
            self._count(line, len(event.value) + 2, depth)
            node = _Node(self._scalar(event, line), line, event, self._characters - before)
        else:
            self._count(line, 2, depth)
            if event.tag not in (None, "!", f"{_TAG}map", f"{_TAG}seq"):
                raise self._unknown_tag(event.tag, line)
            children = []
            while not isinstance(child := next(self._events), yaml.CollectionEndEvent):
                children.append(self._node(child, depth + 1))
            is_list = isinstance(event, yaml.SequenceStartEvent)
            value = [item.value for item in children] if is_list else self._section(children, line)
            height = 1 + max((item.height for item in children), default=0)
            node = _Node(value, line, None, self._characters - before, height)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _count(self, line: int, characters: int, depth: int) -> None:
        self._characters += characters
        if depth > DEPTH_MAX:
            raise self._error(line, f"values are nested over {DEPTH_MAX} deep. Flatten them")
        if self._characters > EXPANDED_CHARACTERS_MAX:
            limit = f"{EXPANDED_CHARACTERS_MAX >> 20} MiB"
            raise self._error(line, f"aliases expand this file to over {limit}. Use fewer")

    def _scalar(self, event: yaml.ScalarEvent, line: int) -> Any:
        scalars: Any = self._scalars
        tag = event.tag
        if tag in (None, "!"):
            tag = scalars.resolve(yaml.ScalarNode, event.value, event.implicit)
        kind = str(tag).removeprefix(_TAG)
        try:
            if self._is_json and not event.style:
                return json.loads(event.value)  # To YAML 1.1, 1e-5 is text.
            if kind in ("str", "timestamp", "merge", "value"):
                return event.value
            if kind in ("null", "bool", "int", "float"):
                return scalars.yaml_constructors[tag](scalars, yaml.ScalarNode(kind, event.value))
        except (ValueError, LookupError):
            raise self._error(line, f"{event.value[:40]!r} is no valid {kind}. Quote it") from None
        raise self._unknown_tag(str(tag), line)

    def _unknown_tag(self, tag: str, line: int) -> UserError:
        return self._error(
            line, f"the tag {tag.replace(_TAG, '!!')} is not supported. Write a plain value"
        )

    def _section(self, children: list[_Node], line: int) -> Section:
        section = Section(self._source.path, line)
        own: dict[Any, int] = {}
        for key, node in zip(children[::2], children[1::2], strict=True):
            if key.scalar is None:
                raise self._error(
                    key.line, "a key must be a word. If this file is a template, render it first"
                )
            if _ODD_SPACE.match(key.scalar.value) and not key.scalar.style:
                raise self._error(key.line, _ODD_SPACE_PROBLEM)
            if key.value == "<<" and not key.scalar.style:
                self._merge(section, node, key.line)
            elif key.value in own:
                raise self._error(
                    key.line, f"{key.value!r} is already set on line {own[key.value]}. Keep one"
                )
            else:
                own[key.value] = key.line
                section._put(key.value, key.line, node)
        return section

    def _merge(self, section: Section, node: _Node, line: int) -> None:
        for other in node.value if isinstance(node.value, list) else [node.value]:
            if not isinstance(other, Section):
                raise self._error(line, "<< takes a mapping or a list of them, as in <<: *defaults")
            for key, entry in other._entries.items():
                if key not in section:
                    section._put(key, *entry)
