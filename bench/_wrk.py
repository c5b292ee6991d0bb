"""A closed-loop load from wrk, which costs far less a request than any server does."""

import re
import subprocess
import tempfile

from bench._errors import BenchError
from bench._servers import HOST, Server

_SCRIPT = """
wrk.method = "POST"
wrk.headers["Content-Type"] = "application/json"
wrk.body = [==[%s]==]
"""
_IN_TURN = """
local bodies, requests, turn = {%s}, {}, 0
function init()
  for i, body in ipairs(bodies) do requests[i] = wrk.format(nil, nil, nil, body) end
end
function request()
  turn = turn %% #requests + 1
  return requests[turn]
end
"""


def requests_per_s(server: Server, *bodies: bytes, connections: int, seconds: int) -> float:
    with tempfile.NamedTemporaryFile("w", suffix=".lua") as script:
        script.write(_SCRIPT % bodies[0].decode())
        if bodies[1:]:  # Calling Lua for each request costs too much to do it for one body.
            script.write(_IN_TURN % ",".join(f"[==[{body.decode()}]==]" for body in bodies))
        script.flush()
        flags = f"--threads 1 --connections {connections} --duration {seconds}s --timeout 30s"
        url = f"http://{HOST}:{server.port}{server.path}"
        command = ["wrk", *flags.split(), "--script", script.name, url]
        try:
            done = subprocess.run(command, capture_output=True, text=True, timeout=seconds + 60)
        except FileNotFoundError:
            raise BenchError("wrk is not installed. On Debian: apt-get install wrk") from None
    rate = re.search(r"Requests/sec:\s+([\d.]+)", done.stdout)
    if not rate or not float(rate[1]) or re.search("Non-2xx|Socket errors", done.stdout):
        raise BenchError(f"requests failed under load:\n{done.stdout}{done.stderr}")
    return float(rate[1])
