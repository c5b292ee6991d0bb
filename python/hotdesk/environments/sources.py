"""Records which of the user's files an app was made from, so that an update can see what changed.

The first import of an app records each module of the user's, and the modules that those would
import later. Every other process of that version imports the same text, whatever the disk has then.
So an edit that is half done, or that an update has rejected, never reaches a running version.
"""

import binascii
import contextlib
import importlib.util
import itertools
import marshal
import os
import sys
import zlib
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType
from typing import Any

from hotdesk.base import importing, origins, python_source
from hotdesk.base.errors import UserError
from hotdesk.environments import libraries

FILES_MAX = 4096  # Files beyond this number are not watched.
KEPT_BYTES_MAX = 3 << 20  # Of compressed source. Modules that do not fit must not change on disk.
_SEARCHED_FILES_MAX = 256
_COMPARED_BYTES_MAX = 64 << 10  # Larger data files are compared by ctime and size alone.

_stamps: dict[str, str] = {}  # Each watched path's ctime and size.
_modules: dict[str, bytes] = {}  # Each recorded module's text, in the order of import.
_compiled: dict[str, CodeType] = {}  # The code of the recorded modules that were imported.
_data: list[str] = []  # Other files that count towards the version.
# Recorded modules that are not yet imported, by path: compressed source, or a checksum if too big.
_snapshot: dict[str, bytes | int] = {}
_is_recording = True
_get_code = SourceFileLoader.get_code


def watch() -> None:
    """Hooks the import system. Call it before the user's code is imported."""
    SourceFileLoader.get_code = _get_users_code  # type: ignore[method-assign, assignment]
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _DeletedModules)


def restore(snapshot: str) -> None:
    """Makes imports use the source text that `describe` recorded, whatever is on disk now."""
    global _is_recording
    _is_recording = False
    _snapshot.update(marshal.loads(binascii.a2b_base64(snapshot)))


def text_of(path: str) -> bytes:
    """Returns the source that an import of this file would run."""
    kept = _snapshot.get(path)
    if isinstance(kept, bytes):
        return zlib.decompress(kept)
    text = _read(path)
    if text is None or kept not in (None, zlib.crc32(text)):
        raise UserError(
            f"{path} has changed since this version of the app was loaded, and the app is too "
            "large for hotdesk to keep all of its text. Deploy it again"
        )
    return text


def include_file(path: str) -> None:
    """Makes a file that the framework reads part of the app's version."""
    _data.append(path)


def include_download(folder: str) -> None:
    """Marks a downloaded folder as always changed, since only an import can recheck its URL."""
    _stamps[folder] = "downloaded"


def include_folder(folder: str) -> None:
    """Makes every file in a folder part of the app's version, unless the file is hidden."""
    for parent, folders, names in os.walk(folder):
        if "pyvenv.cfg" in names:
            folders.clear()
            continue
        if len(_stamps) < FILES_MAX:
            _stamps[parent] = _stamp(parent)  # A folder's ctime changes when a file is added.
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__pycache__")))
        _data.extend(
            os.path.join(parent, name) for name in sorted(names) if not name.startswith(".")
        )
        if len(_data) > FILES_MAX // 2:
            del _data[FILES_MAX // 2 :]
            return


def describe(identity: str) -> dict[str, Any]:
    """Returns the fields of an app's description that src/spec/spec.c reads about its files."""
    import hashlib

    global _is_recording
    _is_recording = False
    imported = set(_modules)
    names = _record_later_imports()
    digest = hashlib.sha256(ascii(identity).encode())
    for path in sorted(_modules):
        digest.update(f"{path!a} {len(_modules[path])}".encode() + _modules[path])
    for path in _data:
        if path.endswith(".py") and path not in _modules:
            digest.update(_record(path) or b"")
        elif path not in _modules:
            _stamps[path] = _stamp(path)
            digest.update(f"{path!a} {_content_if_small(path) or _stamps[path]!a}".encode())

    for folder in _find_distributions(names):
        _stamps[folder] = _stamp(folder)
        digest.update(ascii(folder).encode())

    snapshot: dict[str, bytes | int] = {}
    size = 0
    for path, text in _modules.items():
        packed = zlib.compress(text, 1) if size <= KEPT_BYTES_MAX else b""
        size += len(packed)
        snapshot[path] = packed if size <= KEPT_BYTES_MAX else zlib.crc32(text)
    _snapshot.update((path, text) for path, text in snapshot.items() if path not in imported)
    _modules.clear()
    _compiled.clear()
    return {
        "fingerprint": digest.hexdigest(),
        "sources": {path: stamp for path, stamp in _stamps.items() if path.isprintable()},
        "snapshot": binascii.b2a_base64(marshal.dumps(snapshot), newline=False).decode(),
    }


def _find_distributions(names: set[str]) -> Iterator[str]:
    """Yields the .dist-info folders of the packages that the app has imported, or names."""
    packages = {name.partition(".")[0].lower() for name in (*list(sys.modules), *names)}
    for folder in libraries.folders():
        for entry in sorted(os.listdir(folder)):
            if not entry.endswith(".dist-info"):
                continue
            path = os.path.join(folder, entry)
            listed = (_read(os.path.join(path, "top_level.txt")) or b"").decode(errors="replace")
            if packages.intersection([entry.partition("-")[0].lower(), *listed.lower().split()]):
                yield path


def _stamp(path: str) -> str:
    """Returns a file's ctime and size, in the format of src/spec/sources.c."""
    try:
        found = os.stat(path)
    except OSError:
        return ""
    return "{}.{} {}".format(*divmod(found.st_ctime_ns, 10**9), found.st_size)


def _read(path: str) -> bytes | None:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read()
    return None


def _content_if_small(path: str) -> bytes | None:
    with contextlib.suppress(OSError):
        if os.path.isfile(path) and os.path.getsize(path) <= _COMPARED_BYTES_MAX:
            return b"=" + (_read(path) or b"")
    return None


def _record(path: str) -> bytes | None:
    stamp = _stamp(path)  # Stat before reading, so that an edit in between is not missed.
    text = _read(path)
    if text is not None and len(_stamps) < FILES_MAX:
        _stamps[path], _modules[path] = stamp, text
    return text


def _is_library(path: str) -> bool:
    return origins.is_library(path) or path.startswith(origins.OURS)


def _get_users_code(loader: SourceFileLoader, name: str) -> CodeType | None:
    path = loader.path
    if _is_library(path) and name.partition(".")[0] not in importing.users_packages:
        return _get_code(loader, name)
    text = text_of(path) if path in _snapshot else None
    _snapshot.pop(path, None)  # Used only once, since a reload should read the file.
    if _is_recording:
        _record(os.path.abspath(path))
    code = _compile(loader, name, text)
    if _is_recording and code:
        _compiled[os.path.abspath(path)] = code
    return code


def _compile(loader: SourceFileLoader, name: str, text: bytes | None) -> CodeType | None:
    """Compiles the snapshot's `text` if the file has changed since, and otherwise the file."""
    path = loader.path
    if text is not None and text != _read(path):
        return loader.source_to_code(text, path)
    try:
        if not _is_library(path) and not _drop_stale_pyc(path):
            return loader.source_to_code(loader.get_data(path), path)
        return _get_code(loader, name)
    except (SyntaxError, ValueError) as error:
        if getattr(error, "filename", None):
            raise
        # Python names no file when it finds NUL bytes, as it does in UTF-16.
        raise SyntaxError(f"Python cannot read {path}: {error}. Save it as UTF-8") from None


class _DeletedModules:
    """An import finder for recorded modules whose files have since been deleted."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: object = None
    ) -> ModuleSpec | None:
        for folder in (sys.path if path is None else path) if _snapshot else ():
            stem = os.path.join(str(folder), name.rpartition(".")[2])
            for file in os.path.join(stem, "__init__.py"), f"{stem}.py":
                if file in _snapshot:
                    is_there = os.path.exists(file)
                    return None if is_there else importlib.util.spec_from_file_location(name, file)
        return None


def _drop_stale_pyc(path: str) -> bool:
    """Deletes a .pyc that may be stale. Returns false if it could not.

    Python trusts a .pyc if the size and the second of the last edit agree. They may after a quick
    edit, and after a copy or an archive has set the date, which only the ctime shows.
    """
    try:
        cache = importlib.util.cache_from_source(path)
        if os.stat(cache).st_mtime_ns <= os.stat(path).st_ctime_ns:
            os.unlink(cache)
    except (OSError, NotImplementedError) as error:  # The latter if Python has no .pyc cache.
        return isinstance(error, FileNotFoundError | NotImplementedError)
    return True


def _record_later_imports() -> set[str]:
    """Records the user's modules that a function, such as a constructor, would import later.

    Returns every name in the import statements that it read. A computed name is missed.
    """
    roots = [root for root in sys.path if root and not _is_library(os.path.join(root, ""))]
    roots = [os.path.abspath(root) for root in roots if os.path.isdir(root)]
    paths, names = list(_modules), set()
    for path in itertools.islice(paths, _SEARCHED_FILES_MAX):
        if path in _compiled:
            imports = python_source.compiled_imports(_compiled[path])
        else:
            imports = python_source.imported_names(python_source.parse(_modules.get(path, b"")))
        for name in imports:
            names.add(name)
            for found in _candidates(name, path, roots):
                if found not in _modules and os.path.isfile(found) and _record(found) is not None:
                    paths.append(found)
    return names


def _candidates(name: str, importer: str, roots: list[str]) -> Iterator[str]:
    parts = [part for part in name.split(".") if part]
    if level := len(name) - len(name.lstrip(".")):
        roots = [os.path.normpath(os.path.join(importer, *[".."] * level))]
    for stem in roots:
        for part in parts:
            stem = os.path.join(stem, part)
            yield f"{stem}.py"
            if not os.path.isdir(stem):
                break
            yield os.path.join(stem, "__init__.py")
