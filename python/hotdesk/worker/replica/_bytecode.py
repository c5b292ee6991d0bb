"""Works out what a paused frame can still do, from its bytecode and variables. Runs no user code.

The source would be easier to read, but in an update the file on disk is already the new version.
"""

import asyncio
import bisect
import dis
import functools
import inspect
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FrameType, MemberDescriptorType

_NOISE = {"EXTENDED_ARG", "NOP", "NOT_TAKEN", "PRECALL", "PUSH_NULL", "TO_BOOL"}
_LOADS = "LOAD_FAST", "LOAD_GLOBAL", "LOAD_DEREF", "STORE_FAST_LOAD_FAST"
_RETURNS = {"RETURN_VALUE", "RETURN_CONST"}
_ENDS = {*_RETURNS, "RERAISE"}
_GOTOS = {"JUMP_FORWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"}
# Exceptions that commonly end a loop. A loop whose code catches one may not be endless.
_EXHAUSTIONS = {"StopIteration", "StopAsyncIteration", "IndexError", "KeyError", "EOFError"}
_EXHAUSTIONS |= {"Empty", "QueueEmpty", "TimeoutError"}
_JUMPS = {*dis.hasjrel, *dis.hasjabs}


@dataclass(frozen=True)
class Use:
    """A dotted name in the code, such as `self.jobs.get`."""

    names: tuple[str, ...]
    line: int | None
    end: int  # The index of the instruction after the name.


class Frame:
    def __init__(self, frame: FrameType) -> None:
        self._frame = frame
        self._steps, self._offsets, self.uses = _read(frame.f_code)
        self._here = max(bisect.bisect_right(self._offsets, frame.f_lasti) - 1, 0)
        self._ahead = self._walk([self._here])

    def is_at(self, use: Use) -> bool:
        return use.line == self._frame.f_lineno

    def will_reach(self, use: Use) -> bool:
        return use.end - 1 in self._ahead

    def has_come_through(self, use: Use) -> bool:
        """Whether every path to here, from the start or from an `except`, passes through `use`."""
        return self._here not in self._walk([0, *self._handlers()], barrier=use.end - 1)

    def constant_after(self, use: Use) -> object:
        """Returns the first argument of the call at `use`, if that is a literal."""
        step = self._steps[min(use.end, len(self._steps) - 1)]
        return step.argval if step.opname in ("LOAD_CONST", "LOAD_SMALL_INT") else None

    def is_looping(self) -> bool:
        return self._has_loop(self._ahead)

    def is_endless(self) -> bool:
        """Whether the frame loops until it fails, or until other code sets a flag."""
        starts = [self._here, *self._exhaustion_handlers()]
        ahead = self._walk(starts, fixed=dict(self._fixed_branches()))
        return self.is_looping() and self._has_loop(ahead) and not self._has_any(ahead, _ENDS)

    def has_way_out(self) -> bool:
        """Whether the frame could return if any flag were set, or any exception caught."""
        return self._has_any(self._walk([self._here, *self._handlers()]), _RETURNS)

    def value_of(self, names: tuple[str, ...]) -> object:
        """Resolves a dotted name. Returns None if that would run a property or `__getattr__`."""
        value = self._frame.f_locals.get(names[0], self._frame.f_globals.get(names[0]))
        for name in names[1:]:
            state = inspect.getattr_static(value, "_state", None)  # Starlette's `app.state`.
            kept = state.get(name) if type(state) is dict else None
            owner, value = value, inspect.getattr_static(value, name, kept)
            if type(value) is MemberDescriptorType:  # A slot.
                value = getattr(owner, name, None)
        return value

    def _has_any(self, indices: set[int], opnames: set[str]) -> bool:
        return any(self._steps[index].opname in opnames for index in indices)

    def _handlers(self) -> Iterator[int]:
        for index, step in enumerate(self._steps):
            if step.opname == "PUSH_EXC_INFO":
                yield index
            elif step.opname.startswith("SETUP_") and step.opcode in _JUMPS:  # Python 3.10.
                yield bisect.bisect_left(self._offsets, step.argval)

    def _exhaustion_handlers(self) -> Iterator[int]:
        for use in self.uses:
            if use.names[-1] not in _EXHAUSTIONS:
                continue
            for index, step in enumerate(self._steps[use.end : use.end + 5], use.end):
                if step.opname.endswith("EXC_MATCH"):  # Its jump is for other exceptions.
                    yield index + (1 if step.opcode in _JUMPS else 2)
                    break

    def _has_loop(self, indices: set[int]) -> bool:
        """Whether these instructions jump backward, apart from the jump inside each `await`."""
        jumps = (self._steps[i] for i in indices if self._steps[i].opcode in _JUMPS)
        return any(
            each.argval <= each.offset and not each.opname.endswith("NO_INTERRUPT")
            for each in jumps
        )

    def _fixed_branches(self) -> Iterator[tuple[int, bool]]:
        """Yields each test of a flag that this code does not set, and whether it would jump now."""
        stored = {self._steps[i].argval for i in self._ahead if "STORE" in self._steps[i].opname}
        for use in self.uses:
            is_call = use.names[-1] in ("is_set", "wait")
            index, last = use.end, len(self._steps) - 1
            while is_call and index < last and not self._steps[index - 1].opname.startswith("CALL"):
                index += 1
            opname = self._steps[min(index, last)].opname
            if use.names[-1] in stored or not opname.endswith(("IF_TRUE", "IF_FALSE")):
                continue
            flag = self.value_of(use.names[:-1] if is_call else use.names)
            if is_call and (type(flag) is threading.Event or type(flag) is asyncio.Event):
                flag = flag.is_set()
            if type(flag) is bool:
                yield index, flag == opname.endswith("IF_TRUE")

    def _walk(
        self, starts: list[int], *, fixed: dict[int, bool] | None = None, barrier: int = -1
    ) -> set[int]:
        """Returns the instructions that are reachable from `starts` without an exception."""
        found: set[int] = set()
        pending = list(starts)
        while pending:
            index = pending.pop()
            if index < len(self._steps) and index != barrier and index not in found:
                found.add(index)
                pending += self._successors(index, fixed.get(index) if fixed else None)
        return found

    def _successors(self, index: int, jumps: bool | None) -> Iterator[int]:
        step = self._steps[index]
        if step.opcode in _JUMPS and not step.opname.startswith("SETUP_") and jumps is not False:
            yield bisect.bisect_left(self._offsets, step.argval)
        if step.opname not in (*_ENDS, *_GOTOS, "RAISE_VARARGS") and not jumps:
            yield index + 1
        if step.opname == "GET_ANEXT":  # An `async for` ends by an exception.
            yield from (i for i, each in enumerate(self._steps) if each.opname == "END_ASYNC_FOR")


@functools.lru_cache(maxsize=256)
def _read(code: CodeType) -> tuple[list[dis.Instruction], list[int], list[Use]]:
    steps = [each for each in dis.get_instructions(code) if each.opname not in _NOISE]
    lines = {at: line for start, end, line in code.co_lines() for at in range(start, end, 2)}
    uses = []
    for index, step in enumerate(steps):
        if step.opname.startswith(_LOADS):
            names = [step.argval[-1] if isinstance(step.argval, tuple) else step.argval]
            end = index + 1
            while end < len(steps) and steps[end].opname in ("LOAD_ATTR", "LOAD_METHOD"):
                names.append(steps[end].argval)
                end += 1
            uses.append(Use(tuple(names), lines.get(steps[end - 1].offset), end))
    return steps, [each.offset for each in steps], uses
