"""Which tasks and threads a draining replica can expect to end."""

import asyncio
import contextlib
import itertools
import queue
import sys
import threading
import time
import types

import pytest
from harness import wait_for
from hotdesk.worker.replica._stacks import Outlook, Stack, frames_from


async def sleeps(state):
    await asyncio.sleep(30)


async def counts(state):
    for _ in range(3):
        await asyncio.sleep(30)


async def polls(state):
    while time.time() < 1e12:
        await asyncio.sleep(30)


async def retries(state):
    while True:
        try:
            return await asyncio.sleep(30)
        except OSError:
            continue


async def sets_its_own_flag(state):
    while state.is_running:
        await asyncio.sleep(30)
        state.is_running = False


async def numbers():
    for number in itertools.count():
        await asyncio.sleep(30)
        yield number


async def reads_a_stream(state):
    async for _ in numbers():
        pass


async def reads_streams_for_ever(state):
    while True:
        async for _ in numbers():
            pass


async def ticks(state):
    while True:
        try:
            await sleeps(state)
        except asyncio.CancelledError:
            break


async def ticks_until_a_flag(state):
    state.is_running = True
    while state.is_running:
        await asyncio.sleep(30)


async def ticks_until_an_event(state):
    while not state.stop.is_set():
        await asyncio.sleep(30)


async def awaits_an_event(state):
    await state.stop.wait()


async def awaits_nothing(state):
    await asyncio.Future()


async def sleeps_for_an_hour(state):
    await asyncio.sleep(3600)


async def awaits_a_job(state):
    while await state.empty.get():
        await asyncio.sleep(30)


async def has_the_last_job(state):
    while True:
        await state.one.get()
        await asyncio.sleep(30)


async def will_gather_jobs(state):
    while True:
        await asyncio.sleep(30)
        state.one.get_nowait()


async def polls_for_a_job(state):
    while True:
        with contextlib.suppress(asyncio.QueueEmpty):
            state.empty.get_nowait()
        await asyncio.sleep(30)


async def has_polled_the_last_job(state):
    while True:
        if state.listed:
            await counts(state.listed.pop())
        await asyncio.sleep(30)


async def may_have_a_batch(state):
    while True:
        while not state.empty.empty():
            state.empty.get_nowait()
        await asyncio.gather(counts(state))


async def borrows_from_a_pool(state):
    while True:
        await asyncio.sleep(30)
        await state.one.put(await state.one.get())


TASKS = {
    Outlook.FINITE: [sleeps, counts, polls, retries, sets_its_own_flag, reads_a_stream],
    Outlook.ENDLESS: [
        *(ticks, ticks_until_a_flag, ticks_until_an_event),
        *(reads_streams_for_ever, borrows_from_a_pool, polls_for_a_job),
    ],
    Outlook.BLOCKED: [awaits_an_event, awaits_nothing, sleeps_for_an_hour, awaits_a_job],
    Outlook.BACKLOG: [has_the_last_job, has_polled_the_last_job, will_gather_jobs],
    Outlook.POLLS: [may_have_a_batch],
}


@pytest.mark.parametrize(
    ("function", "outlook"), [(each, outlook) for outlook in TASKS for each in TASKS[outlook]]
)
def test_the_outlook_of_a_task(function, outlook):
    async def look():
        state = types.SimpleNamespace(
            is_running=True, stop=asyncio.Event(), empty=asyncio.Queue(), one=asyncio.Queue()
        )
        state.one.put_nowait("job")
        state.listed = ["job"]
        task = asyncio.create_task(function(state))
        await asyncio.sleep(0)
        return Stack.of_task(task).outlook()

    assert asyncio.run(look()) is outlook


def pauses(stop, jobs):
    stop.wait(50)


def paces_itself(stop, jobs):
    for _ in range(3):
        stop.wait(50)


def runs_out(stop, jobs):
    rows = iter(range(3))
    try:
        while True:
            stop.wait(50)
            next(rows)
    except StopIteration:
        pass


def beats(stop, jobs):
    while not stop.wait(50):
        pass


def naps(stop, jobs):
    while not stop.is_set():
        time.sleep(0.01)


def consumes(stop, jobs):
    for _ in iter(jobs.get, None):
        pass


@pytest.mark.parametrize(
    ("function", "outlook"),
    [
        (pauses, Outlook.FINITE),
        (paces_itself, Outlook.FINITE),
        (runs_out, Outlook.FINITE),
        (beats, Outlook.ENDLESS),
        (naps, Outlook.ENDLESS),
        (consumes, Outlook.BLOCKED),
    ],
)
def test_the_outlook_of_a_thread(function, outlook):
    stop, jobs = threading.Event(), queue.SimpleQueue()
    thread = threading.Thread(target=function, args=[stop, jobs])
    thread.start()

    def has_it():
        stack = Stack.of_thread(frames_from(sys._current_frames()[thread.ident]))
        return stack.is_users and stack.outlook() is outlook

    try:
        assert wait_for(has_it, 10)
    finally:
        stop.set()
        jobs.put(None)
        thread.join()
