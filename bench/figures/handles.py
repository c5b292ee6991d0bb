"""What a call between deployments costs: a number, then a 16 MiB array, there and back."""

import json

from bench import _chart, _report
from bench._run import Figure, Run
from bench._servers import Server, Work


def _measure(run: Run) -> None:
    def load(server: Server, _round: int) -> dict[str, float]:
        def time_ms(size: int, calls: int) -> float:
            body = json.dumps({"bytes": size, "calls": calls}).encode()
            server.first_answer(body)  # To warm up.
            return float(server.post(body))

        times = {"number": time_ms(0, 500)}
        if server.name != "ray-tuned":  # It answers 500 to an array of this size.
            times["array"] = time_ms(16 << 20, 30)
        return times

    samples = run.sample(Work("handles"), load)
    for key, title, limit in ("number", "A number", 0.1), ("array", "A 16 MiB array", 1):
        _report.table(f"{title} through a handle and back: ms", samples[key], digits=3)
        ratio = _report.of(samples[key], "hotdesk") / _report.of(samples[key], "ray")
        _report.target("hotdesk / Ray Serve", ratio, at_most=limit)
        _chart.add(f"{title} through a handle", samples[key], is_rate=False)


FIGURE = Figure(contenders=["hotdesk", "ray", "ray-tuned"], measure=_measure)
