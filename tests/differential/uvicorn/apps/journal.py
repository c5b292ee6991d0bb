"""How an app tells a case what it saw, and waits for the case's word. Both outlast the server."""

import asyncio
import contextlib
import json
import os
import time


def note(topic, event):
    with open("journal", "a") as file:
        file.write(json.dumps([topic, os.getpid(), event]) + "\n")


@contextlib.contextmanager
def watched(topic):
    """Notes "began", and then "ended" or what was raised."""
    note(topic, "began")
    try:
        yield
    except BaseException as error:
        note(topic, f"ended by {type(error).__name__}")
        raise
    note(topic, "ended")


def is_open(gate):
    return os.path.exists(f"{gate}.open")


async def wait_at(gate):
    while not is_open(gate):
        await asyncio.sleep(0.01)


def block_at(gate):
    while not is_open(gate):
        time.sleep(0.01)
