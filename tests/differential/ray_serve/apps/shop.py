"""A FastAPI ingress."""

import contextlib
import threading

import numpy
import pydantic
from fastapi import (
    BackgroundTasks,
    Depends,
    FastAPI,
    Form,
    Header,
    HTTPException,
    Request,
    UploadFile,
    WebSocket,
    WebSocketDisconnect,
)
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse, StreamingResponse
from ray import serve


@contextlib.asynccontextmanager
async def lifespan(app):
    app.state.started = True
    yield {"yielded": "kept"}


api = FastAPI(title="Shop", lifespan=lifespan)
api.add_middleware(CORSMiddleware, allow_origins=["*"], allow_methods=["*"])


class Order(pydantic.BaseModel):
    item: str
    count: int = 1


class SoldOut(Exception):
    pass


@api.exception_handler(SoldOut)
def sold_out(request, error):
    return JSONResponse({"sold out": str(error)}, 409)


@api.get("/free")
def free():
    return "no self"


def customer(x_customer: str = Header("nobody")):
    return x_customer.title()


@serve.deployment(ray_actor_options={"num_cpus": 0})
@serve.ingress(api)
class Shop:
    def __init__(self, name):
        self.name, self.chores, self.closes = name, [], []
        self.meeting = threading.Barrier(2)

    @api.get("/")
    def home(self):
        return self.name

    @api.get("/items/{item}")
    async def item(self, item: str, count: int = 1, who: str = Depends(customer)):
        if item == "tea":
            raise HTTPException(404, "no tea")
        if item == "cake":
            raise SoldOut(item)
        return {"item": item, "count": count, "for": who}

    @api.post("/orders", status_code=201)
    async def order(self, order: Order, chores: BackgroundTasks) -> Order:
        chores.add_task(self.chores.append, order.item)
        return order

    @api.post("/upload")
    async def upload(self, file: UploadFile, note: str = Form()):
        return [file.filename, len(await file.read()), note]

    @api.get("/scope")
    async def scope(self, request: Request):
        return [request.scope["path"], request.scope["root_path"], request.app.state.started]

    @api.get("/state")
    async def state(self, request: Request):
        return getattr(request.state, "yielded", "lost")

    @api.get("/meet")
    def meet(self):
        self.meeting.wait(10)
        return "met"

    @api.get("/numpy")
    async def array(self):
        return numpy.arange(2)

    @api.get("/crash")
    async def crash(self):
        raise RuntimeError("secret")

    @api.get("/events")
    async def events(self):
        return StreamingResponse(
            (f"data: {n}\n\n" for n in range(3)), media_type="text/event-stream"
        )

    @api.websocket("/talk")
    async def talk(self, socket: WebSocket):
        await socket.accept(subprotocol=next(iter(socket.scope["subprotocols"]), None))
        try:
            await socket.send_json([socket.scope["path"], dict(socket.query_params)])
            while (text := await socket.receive_text()) != "bye":
                await socket.send_bytes(text.upper().encode())
            await socket.close(4001, "asked to")
        except WebSocketDisconnect as gone:
            self.closes.append(gone.code)

    @api.websocket("/private")
    async def private(self, socket: WebSocket):
        await socket.close()

    @api.get("/closes")
    async def seen_closes(self):
        return self.closes

    @api.get("/chores")
    async def done_chores(self):
        return self.chores


@api.get("/late")
def late():
    return "kept"


app = Shop.bind("corner shop")
