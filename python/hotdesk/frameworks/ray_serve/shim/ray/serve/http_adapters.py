"""FastAPI dependencies that turn a request into the input of a `DAGDriver`'s graph."""

import io
from typing import Any

from starlette.requests import Request


def starlette_request(request: Request) -> Request:
    return request


async def json_request(request: Request) -> Any:
    return await request.json() if await request.body() else {}


async def json_to_ndarray(request: Request) -> Any:
    import numpy

    given = await request.json()
    array = numpy.array(given["array"], dtype=given.get("dtype"))
    return array.reshape(given["shape"]) if given.get("shape") else array


async def pandas_read_json(request: Request) -> Any:
    import pandas  # type: ignore[import-untyped]

    return pandas.read_json(io.BytesIO(await request.body()), **request.query_params)
