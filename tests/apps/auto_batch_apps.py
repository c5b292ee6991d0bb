"""Serve apps around `auto_batch_models`."""

import threading

from fastapi import FastAPI
from ray import serve
from transformers import TextClassificationPipeline

# isort: split
# Last, since the apps share only the libraries that come before this module's classes.
from auto_batch_models import answer, load, make_tokenizer, wait_at


@serve.deployment
class Plain:
    def __call__(self, request):
        return answer(**request.query_params)


@serve.deployment
class Piped:
    """A pipeline counts its calls, which is no request's state."""

    def __init__(self):
        self.classify = TextClassificationPipeline(
            model=load("classifier"), tokenizer=make_tokenizer()
        )

    def __call__(self, request):
        if gate := request.query_params.get("gate"):
            return wait_at(gate)
        return self.classify(request.query_params["ids"].replace(",", " "))[0]["score"]


@serve.deployment
class Forgetful:
    def __call__(self, request):
        query = dict(request.query_params)
        self.language = query.pop("language", "en")
        return [answer(**query), self.language]


@serve.deployment
class Locking:
    def __init__(self, is_hidden):
        lock = threading.Lock()
        self.lock = (lock,) if is_hidden else lock

    def __call__(self, request):
        with self.lock[0] if isinstance(self.lock, tuple) else self.lock:
            return answer(**request.query_params)


api = FastAPI()


@serve.deployment
@serve.ingress(api)
class Routes:
    @api.get("/")
    def predict(self, case: str, ids: str = "", gate: str | None = None):
        return answer(case, ids, gate)

    @api.get("/ping")
    def ping(self):
        return "pong"


@serve.deployment(max_ongoing_requests=32)
class Front:
    def __init__(self, back):
        self.back = back

    async def __call__(self, request):
        return await self.back.predict.remote(**request.query_params)


@serve.deployment
class Back:
    def predict(self, **query):
        return answer(**query)


plain, routes, graph = Plain.bind(), Routes.bind(), Front.bind(Back.bind())
forgetful = surprising = Forgetful.bind()
locking, hiding = Locking.bind(False), Locking.bind(True)
piped = Piped.bind()
