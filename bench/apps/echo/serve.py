from ray import serve
from starlette.requests import Request
from starlette.responses import Response


@serve.deployment
class Echo:
    async def __call__(self, request: Request) -> Response:
        return Response(await request.body())


app = Echo.bind()
