"""BentoML's own clients, asking the class service on the port that is given."""

import asyncio
import json
import sys
import tempfile
from pathlib import Path

import bentoml
import numpy

url, answers = f"http://127.0.0.1:{sys.argv[1]}", []

with bentoml.SyncHTTPClient(url) as client, tempfile.NamedTemporaryFile(suffix=".txt") as file:
    Path(file.name).write_text("quiet")
    answers += [client.greet("a", times=2), client.reshape(numpy.arange(4)).tolist()]
    answers += [client.back_file(Path(file.name)).read_text(), list(client.points(2))]
    try:
        client.fail("NotFound")
    except bentoml.exceptions.BentoMLException as error:
        answers.append([type(error).__name__, str(error)])


async def ask():
    async with bentoml.AsyncHTTPClient(url) as client:
        answers.append([await client.is_ready(), await client.lengths(["ab", "c"])])
        answers.append([point async for point in client.points(2)])
        task = await client.job.submit(seconds=0.1)  # SyncHTTPClient's fails on any server.
        while (await task.get_status()).value == "in_progress":
            await asyncio.sleep(0.02)
        answers.append(await task.get())


asyncio.run(ask())
print(json.dumps(answers))
