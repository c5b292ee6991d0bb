"""A class service whose limits come from the code, a file and a variable."""

import asyncio
from collections.abc import AsyncGenerator

import bentoml


@bentoml.service(traffic={"timeout": 50, "max_concurrency": 9}, path_prefix="/v1")
class Limited:
    def __is_alive__(self):
        return False

    @bentoml.api
    async def sleep(self) -> str:
        await asyncio.sleep(9)
        return "woke"

    @bentoml.api
    async def stream(self) -> AsyncGenerator[str, None]:
        yield "before "
        await asyncio.sleep(2.2)
        yield "after"
