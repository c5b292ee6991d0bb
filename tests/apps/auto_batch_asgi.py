"""A Starlette `def` route around `auto_batch_models`."""

from auto_batch_models import answer
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

asgi = Starlette(routes=[Route("/", lambda request: JSONResponse(answer(**request.query_params)))])
