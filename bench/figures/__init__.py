"""One file per figure."""

from bench.figures import echo, planner, queue, start

FIGURES = {
    "echo": echo.FIGURE,
    "queue": queue.FIGURE,
    "start": start.FIGURE,
    "day": planner.DAY,
    "plan": planner.PLAN,
}
