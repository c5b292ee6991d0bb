"""One request at a time, with room for one more to wait."""

import asyncio

from ray import serve


@serve.deployment(max_ongoing_requests=1, max_queued_requests=1)
class Narrow:
    def __init__(self):
        self.cancelled = 0

    async def __call__(self, request):
        try:
            await asyncio.sleep(float(request.query_params.get("sleep", 0)))
        except asyncio.CancelledError:
            self.cancelled += 1
            raise
        return self.cancelled


app = Narrow.bind()
