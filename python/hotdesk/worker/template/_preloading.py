"""Imports libraries in a template, ahead of the user's code, and says if one cannot be shared."""

import contextlib
import itertools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any

from hotdesk.environments import libraries
from hotdesk.worker.template import (
    _import_settings,
    _intercepting,
    _leading_imports,
    _preload_recorder,
)
from hotdesk.worker.template._leading_imports import Import
from hotdesk.worker.template._patches import Patches

Audit = Callable[[], "Finding | None"]


@dataclass(kw_only=True)
class Finding:
    """Why a template cannot fork, as the fields of a "loaded" message."""

    fork_blocker: str
    library: str | None = None  # The library to exclude, if that would be enough.
    safe_count: int = 0  # How many of the preloads came before that library.
    is_tainted: bool = False  # The user's code would now run differently from a fresh process.


def import_leading(
    first: SourceFileLoader | None, modules: Sequence[str], audit: Audit
) -> Finding | None:
    """Imports the libraries that the user's code begins with.

    Unless a finding `is_tainted`, the process can still serve.
    """
    for each in _leading_imports.imports(first, modules, {}):
        if _is_done(each):
            continue
        if "." not in each.module and libraries.is_missing(each.module):
            break
        before = None if libraries.is_trusted(each.module) else Patches()
        settings = _import_settings.Baseline()
        try:
            finding = _import(each, before, audit, may_run_users_code=True)
        except BaseException as error:
            fail_again(each.module, error)
            return Finding(fork_blocker=f"raised {type(error).__name__}", library=each.module)
        if finding:
            libraries.exclude([each.module])
            if not before or _has_side_effects(before, settings):
                _preload_recorder.may_record = False
            return finding
    return None


def preload(imports: list[_preload_recorder.Step], audit: Audit) -> Finding | None:
    """Repeats the imports that a replica recorded. After a finding, the process must exit."""
    for count, step in enumerate(imports):
        name, changes = step["module"], step["changes"]
        is_excluded = libraries.is_excluded(name)
        due = (
            _leading_imports.imports(None, [name], changes)
            if is_excluded
            else [Import(name, (), changes)]
        )
        for each in itertools.filterfalse(_is_done, due):
            has_known_importer = step["has_known_importer"] and not is_excluded
            before = None if has_known_importer or libraries.is_trusted(each.module) else Patches()
            if each.module not in sys.modules:
                _preload_recorder.expect(each.module, each.changes.get("env", {}))
            try:
                finding = _import(each, before, audit, may_run_users_code=False)
            except Exception as error:
                why = f"the import of {each.module} raised {type(error).__name__} in a template"
                return Finding(fork_blocker=why, safe_count=count)
            if finding:
                return replace(finding, safe_count=count)
        if is_excluded:  # The recorder did not watch its effect on later imports.
            break
    return None


def _is_done(wanted: Import) -> bool:
    module = sys.modules.get(wanted.module)
    return type(module) is ModuleType and vars(module).keys() >= set(wanted.names)


def _has_side_effects(patches: Patches, settings: _import_settings.Baseline) -> bool:
    """Whether an import changed more than its own modules."""
    patches.expect(*sys.modules)
    is_patched = patches.find() or patches.is_configured
    return bool(is_patched or settings.changes() != {"env": {}, "filters": []})


def _import(
    wanted: Import, before: Patches | None, audit: Audit, *, may_run_users_code: bool
) -> Finding | None:
    """Imports and checks one library. With no `before`, it is trusted, and only audited."""
    found: list[str] = []
    clashes: list[str] = []  # Conflicts with what the user's code does before this import.
    count = len(sys.modules)

    def guard(original: Any, name: str, *rest: Any) -> Any:
        if name not in sys.modules and not libraries.is_preloadable(name):
            found.append(f"imported {name}")
            if not may_run_users_code:
                raise ImportError(name=name)
        return original(name, *rest)

    with contextlib.ExitStack() as stack:
        if before:
            # Most apps have only trusted libraries, and need not spend time on this import.
            from hotdesk.worker.template import _process_state

            stack.enter_context(_process_state.watching(found))
        stack.enter_context(
            _import_settings.replaying(wanted.changes, clashes, minds_filters=bool(before))
        )
        stack.callback(_intercepting.imports(guard).end)
        try:
            __import__(wanted.module, fromlist=wanted.names)
        except ImportError:
            if may_run_users_code or not found:
                raise
    # A patch of another library clashes: user code before this import expects the original.
    if before and (patched := before.find_in_others()):
        clashes.append(f"patched {patched}")
    if reasons := clashes + found:
        return Finding(fork_blocker=reasons[0], library=wanted.module, is_tainted=bool(clashes))
    needs_audit = len(sys.modules) != count and not libraries.is_standard(wanted.module)
    finding = audit() if needs_audit else None
    return finding and replace(finding, library=wanted.module)


def fail_again(module: str, error: BaseException) -> None:
    """Gives the module's next import the same error. A second run could fail differently."""
    sys.meta_path.insert(0, _Failure(module, error))


@dataclass
class _Failure:
    module: str
    error: BaseException

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name == self.module and self in sys.meta_path:
            sys.meta_path.remove(self)
            raise self.error
