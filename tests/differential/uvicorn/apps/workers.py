"""A module that makes, as it is imported, all that each worker must have for itself."""

import atexit
import itertools
import json
import os
import random
import secrets
import subprocess
import tempfile
import uuid

import numpy
from journal import block_at, note

note("import", "ran")
atexit.register(note, "exit handler", "ran")

PID, ID, TOKEN = os.getpid(), uuid.uuid4().hex, secrets.token_hex()
generator, numpy_generator, counter = random.Random(), numpy.random.default_rng(), itertools.count()
folder = tempfile.TemporaryDirectory()
scratch = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
child = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
random.seed(7)


def describe():
    scratch.write(b"x")
    child.stdin.write(b"x")
    return {
        "pid": os.getpid(),
        "tmp": tempfile.gettempdir(),  # One may leave an upload there, for another to find.
        "own": {
            "id": ID,
            "token": TOKEN,
            "generator": generator.random(),
            "numpy's generator": numpy_generator.random(),
            "numpy's global generator": numpy.random.random(),
            "folder": folder.name,
            "child": child.pid,
        },
        "alike": {
            "the pid is the import's": os.getpid() == PID,
            "a seeded draw": random.random(),
            "the counter": next(counter),
            "the file's offset": scratch.tell(),
            "the folder exists": os.path.isdir(folder.name),
            "the child": [child.poll(), child.stdout.read(1).decode()],
        },
    }


async def app(scope, receive, send):
    if scope["type"] == "lifespan":
        for _ in range(2):
            event = (await receive())["type"]
            note(event, describe())
            await send({"type": f"{event}.complete"})
        return
    if scope["path"] == "/hold":  # Blocks the loop, so that the next request goes elsewhere.
        note(gate := scope["query_string"].decode(), "began")
        block_at(gate)
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": json.dumps(os.getpid()).encode()})
