"""The graphs of Ray 2.0 to 2.8. Ray 2.54 has none, so tests/differential cannot have them."""

import pytest

GRAPH = """
import asyncio, ray
from ray import serve
from ray.serve.deployment_graph import InputNode
from ray.serve.drivers import DAGDriver
from ray.serve.http_adapters import json_request

@serve.deployment
class Scale:
    def __init__(self, factor):
        self.factor = factor

    def apply(self, value):
        return value * self.factor

    async def __call__(self, request):
        return [request.query_params["unit"], await request.json()]

@serve.deployment
async def report(first, references, *, scale):
    both = await asyncio.gather(*references)
    return {"first": first, "both": both, "zero": await scale.apply.remote(0)}

double, triple = Scale.bind(2), Scale.bind(3)
with InputNode() as order:
    doubled = double.apply.bind(order["count"])
    graph = report.bind(doubled, [doubled, triple.apply.bind(doubled)], scale=triple)

handle = serve.run(DAGDriver.options(route_prefix="/sum").bind(graph, http_adapter=json_request))
print("by handle:", ray.get(handle.predict.remote(count=1))["both"], flush=True)
serve.run(DAGDriver.bind({"/echo": Scale.bind(1)}), name="raw", route_prefix="/raw", blocking=True)
"""


@pytest.mark.plain
def test_a_driver_makes_the_calls_of_its_graph(project):
    project.write("main.py", GRAPH)
    server = project.start("main.py")
    server.wait_for_log("raw is added|Traceback")
    server.wait_for_text("by handle: [2, 6]")
    assert server.post("/sum/", {"count": 5}).json() == {"first": 10, "both": [10, 30], "zero": 0}
    assert server.post("/sum/", {"count": None}).status == 500
    assert server.post("/raw/echo?unit=kg", [1]).json() == ["kg", [1]]
    assert server.stop() == 0
