from pathlib import Path

from ray import serve
from starlette.requests import Request
from starlette.responses import Response


@serve.deployment
class Gate:
    async def __call__(self, request: Request) -> Response:
        if request.scope["query_string"]:
            Path(request.query_params["fifo"]).read_bytes()
        return Response(await request.body())


app = Gate.bind()
