"""Intercepts every transformers model's `generate` and forward pass."""

import functools
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from hotdesk import spec
from hotdesk.base import errors
from hotdesk.base.import_hooks import after_import, replacing
from hotdesk.worker.batching import batcher, rules
from hotdesk.worker.batching.auto_batch import _scheduler

if TYPE_CHECKING:
    from hotdesk.worker.batching.auto_batch._merging import Call

_FAILURES_MAX = 8  # Batches in a row that failed although no single call did.
_WARNINGS_MAX = 8

_methods: weakref.WeakKeyDictionary[Any, dict[tuple[_scheduler.Scheduler, bool], "_Method"]]
_methods = weakref.WeakKeyDictionary()


def watch() -> None:
    after_import("transformers.modeling_utils", lambda m: _wrap_forward(m.PreTrainedModel))
    after_import("transformers.generation.utils", lambda m: _wrap(m.GenerationMixin, "generate"))


def _wrap_forward(base: Any) -> None:
    """Wraps each subclass's `forward` too, since sentence-transformers calls that directly."""
    construct, wrapped = base.__init__, weakref.WeakSet[type]()

    def wrap_once(cls: type) -> None:
        if cls not in wrapped:
            wrapped.add(cls)
            _wrap(cls, "forward")

    @replacing(base, "__init__")
    def wrap_and_construct(model: Any, /, *args: Any, **kwargs: Any) -> None:
        wrap_once(type(model))
        construct(model, *args, **kwargs)

    _wrap(base, "__call__")
    known = base.__subclasses__()  # Wrap existing classes too: an import may have built models.
    for cls in known:
        known += cls.__subclasses__()
        if "forward" in vars(cls):
            wrap_once(cls)


def _wrap(cls: type, name: str) -> None:
    original = getattr(cls, name)
    generates = name == "generate"
    this_thread = _scheduler.this_thread
    compiler = getattr(sys.modules.get("torch"), "compiler", None)
    is_compiling = getattr(compiler, "is_compiling", bool)

    @replacing(cls, name)
    def intercept(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return original(model, *args, **kwargs)
        if (turn := this_thread.turn) is None:
            if this_thread.on_model:
                this_thread.on_model()
            return original(model, *args, **kwargs)

        turn.has_called_model = True
        if not generates and not rules.is_library_class(type(model)):
            # The user's own forward() is part of the handler. The models within it may be merged.
            return original(model, *args, **kwargs)

        this_thread.turn = None
        try:
            methods = _methods.setdefault(model, {})
            if (turn.scheduler, generates) not in methods:
                methods[turn.scheduler, generates] = _Method(turn.scheduler, type(model), generates)
            return methods[turn.scheduler, generates].call(turn, model, original, args, kwargs)
        finally:
            this_thread.turn = turn


class _Method:
    """One model's `generate` or forward pass, in one replica. The run lock guards it."""

    def __init__(self, scheduler: _scheduler.Scheduler, cls: type, generates: bool) -> None:
        from hotdesk.worker.batching import proof

        self._scheduler = scheduler
        self._generates = generates
        self._name = f"{cls.__name__}.generate" if self._generates else cls.__name__
        self._batcher: batcher.Batcher[Call, Any] = batcher.Batcher(
            self._run,
            name=self._name,
            rows_max=spec.TURNS_MAX,
            isolates_failures=True,  # Only a library's code runs in these batches.
            count_incoming=scheduler.count_incoming,
        )
        self._off_because: str | None = None
        self._reported: list[str] = []
        self._is_new = True
        self._had_other_requests = False
        self._proof = proof.Proof()
        self._failures = 0

    # ---- On a request's thread ----

    def call(
        self,
        turn: _scheduler.Turn[Any],
        model: Any,
        method: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        from hotdesk.worker.batching.auto_batch import _merging

        blocker = turn.find_blocker() or self._off_because
        is_first, self._is_new = self._is_new, False
        # Never interrupt the first request, so as to observe what its handler does.
        turn.must_finish |= is_first
        yields = not turn.must_finish and (self._had_other_requests or turn.has_other_requests())
        call = None
        if not blocker:
            try:
                # Check the model again: a hook or mode set by this request must not affect others.
                if (is_first or yields) and (fault := _merging.find_fault(model)):
                    self._off_because = fault
                    raise rules.Unsafe(fault)
                describe = _merging.Generation if self._generates else _merging.ForwardPass
                call = describe(model, method, args, kwargs)
            except rules.Unsafe as why:
                blocker = str(why)
            except Exception as error:  # Run it alone: the model will raise if the call is bad.
                blocker = f"they could not be examined ({type(error).__name__})"
        if blocker:
            self._report(blocker)

        if call and yields:
            return turn.interrupt(functools.partial(self._submit, call))
        self._scheduler.loop.call_soon_threadsafe(
            self._batcher.count_alone, call.rows if call else 1
        )
        result = method(model, *args, **kwargs)
        if is_first:
            _merging.watch_gradients(result, lambda: self._turn_off("the handler takes gradients"))
        return result

    def _turn_off(self, because: str) -> None:
        self._off_because = because
        self._report(because)

    def _report(self, because: str) -> None:
        if self._reported[-1:] != [because]:
            self._scheduler.loop.call_soon_threadsafe(self._batcher.report_off, because)
        if because not in self._reported and len(self._reported) < _WARNINGS_MAX:
            self._reported.append(because)
            errors.warn(f"--auto-batch runs calls of {self._name} alone, because {because}")

    # ---- On the loop ----

    async def _submit(self, call: "Call") -> Any:
        self._scheduler.on_free.add(self._batcher.reconsider)
        outcome = await self._batcher.submit(
            call, rows=call.rows, group=call.group, length=call.weight
        )
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    async def _run(self, calls: list["Call"]) -> Sequence[Any]:
        self._had_other_requests = len(calls) > 1 or self._scheduler.turn_count > 1
        return await self._scheduler.run_batch(functools.partial(self._compute, calls))

    # ---- On the batches' thread ----

    def _compute(self, calls: list["Call"]) -> list[Any]:
        with calls[0].modes.entered():
            if len(calls) == 1 or self._off_because:
                return self._compute_alone(calls)
            try:
                results = self._compute_merged(calls)
            except rules.Unsafe as why:
                self._turn_off(str(why))
                return self._compute_alone(calls)
            except Exception as error:
                self._failures += not batcher.is_out_of_memory(error)
                if self._failures >= _FAILURES_MAX:
                    self._turn_off(f"its batches fail with {type(error).__name__}: {error}")
                raise
            self._failures = 0
            return results

    def _compute_alone(self, calls: list["Call"]) -> list[Any]:
        """Runs the calls one by one. It returns exceptions, so that no call is run twice."""
        outcomes = []
        for call in calls:
            try:
                outcomes.append(call.run_alone())
            except Exception as error:
                self._failures = 0
                batcher.release_frames(error)
                outcomes.append(error)
        return outcomes

    def _compute_merged(self, calls: list["Call"]) -> list[Any]:
        from hotdesk.worker.batching.auto_batch import _merging

        if fault := _merging.find_fault(calls[0].model):
            raise rules.Unsafe(fault)
        batch = calls[0].join(calls)
        results = calls[0].run_merged(calls, batch)

        def compare() -> str | None:
            at = min(range(len(calls)), key=lambda at: calls[at].length)  # The most padded.
            return _merging.find_difference(calls[at].run_alone(), results[at])

        if self._proof.allows(calls[0].kind, [batch], compare):
            return results
        return self._compute_alone(calls)
