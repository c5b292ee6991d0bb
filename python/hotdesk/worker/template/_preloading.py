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
    _random_state,
)
from hotdesk.worker.template._leading_imports import Import
from hotdesk.worker.template._patches import Patches

Audit = Callable[[], str | None]


@dataclass(kw_only=True)
class Finding:
    obstacle: str
    culprit: str | None = None  # The library to leave to each replica, if that would do.
    harmless: int = 0  # How many of a lesson's imports came before it.
    is_spoilt: bool = False  # The user's code would now run otherwise than in a fresh process.


def import_leading(
    first: SourceFileLoader | None, modules: Sequence[str], audit: Audit
) -> Finding | None:
    """After a finding, the process is as a rule still fit to run the user's code itself."""
    for each in _leading_imports.imports(first, modules, {}):
        if _is_done(each):
            continue
        if "." not in each.module and libraries.is_missing(each.module):
            break
        before = None if libraries.is_trusted(each.module) else Patches()
        surroundings = _import_settings.Baseline()
        try:
            finding = _import(each, before, audit, may_run_users_code=True)
        except BaseException as error:
            fail_again(each.module, error)
            return Finding(obstacle=f"raised {type(error).__name__}", culprit=each.module)
        if finding:
            libraries.exclude([each.module])
            if not before or _has_disturbed(before, surroundings):
                _preload_recorder.disqualify()
            return finding
    return None


def learn(lesson: list[_preload_recorder.Step], audit: Audit) -> Finding | None:
    """After a finding, the process is of no use."""
    for count, step in enumerate(lesson):
        name, changes = step["module"], step["changes"]
        is_left = libraries.is_excluded(name)
        due = (
            _leading_imports.imports(None, [name], changes)
            if is_left
            else [Import(name, (), changes)]
        )
        for each in itertools.filterfalse(_is_done, due):
            is_vouched_for = step["is_vouched_for"] and not is_left
            before = None if is_vouched_for or libraries.is_trusted(each.module) else Patches()
            if each.module not in sys.modules:
                _preload_recorder.expect(each.module, each.changes.get("env", {}))
            try:
                finding = _import(each, before, audit, may_run_users_code=False)
            except Exception as error:
                why = f"the import of {each.module} raised {type(error).__name__} in a template"
                return Finding(obstacle=why, harmless=count)
            if finding:
                return replace(finding, harmless=count)
        if is_left:  # Its teacher did not watch what it did to the rest.
            break
    return None


def _is_done(wanted: Import) -> bool:
    module = sys.modules.get(wanted.module)
    return type(module) is ModuleType and vars(module).keys() >= set(wanted.names)


def _has_disturbed(patches: Patches, surroundings: _import_settings.Baseline) -> bool:
    """Whether an import changed more than its own modules."""
    patches.expect(*sys.modules)
    is_patched = patches.find() or patches.is_configured
    return bool(is_patched or surroundings.changes() != {"env": {}, "filters": []})


def _import(
    wanted: Import, before: Patches | None, audit: Audit, *, may_run_users_code: bool
) -> Finding | None:
    """With no `before`, the library is trusted, and only audited."""
    found: list[str] = []
    clashes: list[str] = []  # With what the user's code does before this import.
    count = len(sys.modules)

    def guard(original: Any, name: str, *rest: Any) -> Any:
        if name not in sys.modules and not libraries.is_preloadable(name):
            found.append(f"imported {name}")
            if not may_run_users_code:
                raise ImportError(name=name)
        return original(name, *rest)

    with contextlib.ExitStack() as stack:
        if before:
            from hotdesk.worker.template import (
                _process_state,  # Most apps need not spend their start on this import.
            )

            stack.enter_context(_random_state.watching(found))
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
    # The user's code may have taken the original first.
    if before and (patched := before.find_in_others()):
        clashes.append(f"patched {patched}")
    is_plain = len(sys.modules) == count or libraries.is_standard(wanted.module)
    obstacle = next(iter(clashes + found), None) or (None if is_plain else audit())
    if not obstacle:
        return None
    return Finding(obstacle=obstacle, culprit=wanted.module, is_spoilt=bool(clashes))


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
