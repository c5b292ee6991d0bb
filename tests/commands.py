"""Deploys an app whose replicas are a program, through the control socket."""

import dataclasses
import json
import socket

from harness import PATIENCE_S, head, read_reply
from hotdesk import spec


def deploy_command(project, argv, *, name="program", slots=1, env=None, folder=None, **deployment):
    """Serves the app at /NAME, and returns the server's reply once the update is over."""
    template = spec.Template(
        framework="command", code={}, module=name, command=list(map(str, argv)), env=env or {}
    )
    only = spec.Deployment(
        name=name, template=template, lanes=[spec.Lane(slots=slots)], **deployment
    )
    description = spec.App(route_prefix=f"/{name}", deployments=[only])
    app = spec.AppManifest(name=name, template=template, description=description)
    manifest = {"version": spec.VERSION, **dataclasses.asdict(spec.Manifest(apps=[app]))}
    body = json.dumps({"manifest": manifest, "folder": folder and str(folder)}).encode()

    [path] = (project.scratch / "run").glob("*.sock")
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(PATIENCE_S)
        connection.connect(str(path))
        connection.sendall(head("/deploy", f"Content-Length: {len(body)}", method="POST") + body)
        return read_reply(connection)
