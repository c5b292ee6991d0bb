"""The batcher that adapters build on, away from any server. tests/c has its policy."""

import asyncio
import weakref

import pytest
from hotdesk.worker.batching.batcher import Batcher, WrongLength, contained


def outcomes(run, submissions, **options):
    async def main():
        batcher = Batcher(run, **{"name": "f", "rows_max": 32, **options})
        calls = [batcher.submit(item, **how) for item, how in submissions]
        return await asyncio.gather(*calls, return_exceptions=True)

    return asyncio.run(main())


def plain(items):
    return [(item, {}) for item in items]


def test_no_batch_has_more_rows_than_the_limit_or_mixes_groups():
    seen = []

    async def run(items):
        seen.append(items)
        return [-item for item in items]

    submissions = [(rows, {"rows": rows, "group": rows == 2}) for rows in (1, 20, 32, 2, 11, 40)]
    assert outcomes(run, submissions) == [-1, -20, -32, -2, -11, -40]
    assert seen == [[1, 20, 11], [32], [2], [40]]


def test_only_the_guilty_call_of_a_failed_batch_fails():
    async def run(items):
        return [1 / item for item in items]

    results = outcomes(run, plain([1, 2, 4, 0, 5]), isolates_failures=True)
    assert isinstance(results.pop(3), ZeroDivisionError)
    assert results == [1, 0.5, 0.25, 0.2]
    assert all(isinstance(each, ZeroDivisionError) for each in outcomes(run, plain([1, 0])))


def test_a_batch_that_ran_out_of_memory_has_let_go_of_it_when_its_halves_run():
    class Tensor:
        pass

    tensors, sizes, kept_errors = weakref.WeakSet(), [], []

    def compute(items):
        assert not tensors
        tensors.add(tensor := Tensor())  # noqa: F841
        sizes.append(len(items))
        if len(items) > 4:
            kept_errors.append(RuntimeError("CUDA out of memory. Tried to allocate 2 GiB"))
            raise kept_errors[-1]
        return items

    async def run(items):
        return await asyncio.to_thread(compute, items)

    assert outcomes(run, plain(range(16)), rows_max=8, isolates_failures=True) == [*range(16)]
    assert sizes == [8, 4, 4, 4, 4]  # It does not try eight again.


def test_a_call_that_runs_out_of_memory_even_alone_does_not_shrink_later_batches():
    sizes = []

    async def run(items):
        if "vast" in items:
            raise MemoryError
        sizes.append(len(items))
        return items

    results = outcomes(run, plain(["vast", *range(7)]), rows_max=4, isolates_failures=True)
    assert isinstance(results[0], MemoryError)
    assert sizes == [1, 2, 4]


@pytest.mark.parametrize(
    "kind", [StopIteration, SystemExit, KeyboardInterrupt, asyncio.CancelledError, BaseException]
)
@pytest.mark.parametrize("is_on_thread", [False, True])
def test_whatever_a_batch_raises_fails_its_calls_once_and_no_others(kind, is_on_thread):
    seen = []

    def compute(items):
        seen.append(items)
        if "a" in items:
            raise kind
        return items

    async def run(items):
        if is_on_thread:
            return await asyncio.to_thread(contained, lambda: compute(items))
        return compute(items)

    first, second, *rest = outcomes(run, plain("abcd"), rows_max=2)
    assert isinstance(first, RuntimeError) and isinstance(second.__cause__, kind)
    assert (rest, seen) == (["c", "d"], [["a", "b"], ["c", "d"]])


def test_a_wrong_number_of_results_is_an_error():
    async def run(items):
        return items[1:]

    assert all(isinstance(each, WrongLength) for each in outcomes(run, plain("ab")))


def test_a_cancelled_caller_is_left_out_and_disturbs_no_other():
    async def main():
        seen, started, gate = [], asyncio.Event(), asyncio.Event()

        async def run(items):
            seen.append(items)
            started.set()
            await gate.wait()
            return items

        batcher = Batcher(run, name="f", rows_max=2)
        tasks = [asyncio.ensure_future(batcher.submit(item)) for item in "abcd"]
        await started.wait()
        tasks[0].cancel()
        tasks[2].cancel()
        gate.set()
        assert await asyncio.gather(tasks[1], tasks[3]) == ["b", "d"]
        assert seen == [["a", "b"], ["d"]]

    asyncio.run(main())
