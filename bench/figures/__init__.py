"""One file per figure."""

from bench.figures import echo, queue, start

FIGURES = {"echo": echo.FIGURE, "queue": queue.FIGURE, "start": start.FIGURE}
