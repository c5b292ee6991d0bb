"""Before 0.33, Starlette wanted a scope's path without the route prefix."""

import pytest

APP = """
    import os, starlette
    from starlette.responses import PlainTextResponse

    starlette.__version__ = os.environ["VERSION"]

    async def plain(scope, receive, send):
        if scope["type"] == "http":
            await PlainTextResponse(f"{scope['root_path']} {scope['path']}")(scope, receive, send)
"""
SERVE = """
    from ray import serve
    from main import plain

    app = serve.deployment(serve.ingress(plain)(type("Ingress", (), {}))).bind()
"""


@pytest.mark.parametrize("target", ["main:plain", "served:app"])
@pytest.mark.parametrize(("version", "path"), [("0.32.0.post1", "/a"), ("0.33.0", "/api/a")])
def test_the_path_suits_the_installed_starlette(project, target, version, path):
    project.write("main.py", APP)
    project.write("served.py", SERVE)
    server = project.serve(target, "--route-prefix", "/api", env={"VERSION": version})
    assert server.get("/api/a").text == f"/api {path}"
