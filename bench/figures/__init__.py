"""One file per figure."""

from bench.figures import (
    auto_batch,
    bentoml,
    echo,
    fleet,
    handles,
    idle,
    memory,
    pipelines,
    planner,
    queue,
    scale,
    seats,
    start,
)

FIGURES = {
    "echo": echo.FIGURE,
    "handles": handles.FIGURE,
    "queue": queue.FIGURE,
    "bento-echo": bentoml.ECHO,
    "bento-queue": bentoml.QUEUE,
    "start": start.FIGURE,
    "memory": memory.FIGURE,
    "scale": scale.FIGURE,
    "pipelines": pipelines.FIGURE,
    "auto-batch": auto_batch.FIGURE,
    "seats": seats.FIGURE,
    "idle": idle.FIGURE,
    "fleet": fleet.WAITS,
    "restart": fleet.RESTART,
    "kill": fleet.KILL,
    "day": planner.DAY,
    "plan": planner.PLAN,
}
