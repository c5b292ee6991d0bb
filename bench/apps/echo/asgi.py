from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send


async def app(scope: Scope, receive: Receive, send: Send) -> None:
    """The same work as the deployment does, with no framework around it."""
    if scope["type"] == "http":
        await Response(await Request(scope, receive).body())(scope, receive, send)
