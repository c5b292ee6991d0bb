"""A real Kubernetes API server on loopback, with no controller, scheduler or node."""

import contextlib
import http.client
import json
import secrets
import ssl
import subprocess

from harness import PATIENCE_S, free_port, wait_for
from programs import BARE_ENV, make_certificate, program


class Cluster:
    def __init__(self, folder):
        self._folder, self._port, self._token = folder, free_port(), secrets.token_hex()
        self._stack = contextlib.ExitStack()
        make_certificate(folder, "tls.crt", "tls.key")
        self._trust = ssl.create_default_context(cafile=folder / "tls.crt")
        (folder / "tokens").write_text(f"{self._token},admin,1,system:masters\n")
        server = {"server": f"https://127.0.0.1:{self._port}", "certificate-authority": "tls.crt"}
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": self._token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (folder / "kubeconfig").write_text(json.dumps(config))

    def _start(self, name, *flags):
        with (self._folder / f"{name}.log").open("wb") as log:
            process = subprocess.Popen(
                [program(name), *flags], cwd=self._folder, env=BARE_ENV, stdout=log, stderr=log
            )
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)
        return process

    def __enter__(self):
        def is_ready():
            assert server.poll() is None, (self._folder / "kube-apiserver.log").read_text()
            with contextlib.suppress(OSError):
                return self.call("GET", "/api/v1/namespaces/default")[0] == 200

        store, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self)
            self._start(
                "etcd",
                *(f"--{each}-client-urls={store}" for each in ("listen", "advertise")),
                *(f"--{each}-peer-urls={peer}" for each in ("listen", "initial-advertise")),
                f"--initial-cluster=default={peer}",
            )
            server = self._start(
                "kube-apiserver",
                f"--etcd-servers={store}",
                "--bind-address=127.0.0.1",
                "--advertise-address=127.0.0.1",
                "--endpoint-reconciler-type=none",
                f"--secure-port={self._port}",
                "--tls-cert-file=tls.crt",
                "--tls-private-key-file=tls.key",
                "--token-auth-file=tokens",
                "--authorization-mode=RBAC",
                "--service-account-issuer=https://issuer.test",
                "--service-account-key-file=tls.crt",
                "--service-account-signing-key-file=tls.key",
                "--service-cluster-ip-range=10.96.0.0/24",
                "--disable-admission-plugins=ServiceAccount",
            )
            wait_for(is_ready, 180)
            on_failure.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def call(self, method, path, body=None):
        """Returns the status and the answer."""
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": "application/json"}
        connection = http.client.HTTPSConnection(
            "127.0.0.1", self._port, context=self._trust, timeout=PATIENCE_S
        )
        with contextlib.closing(connection):
            connection.request(method, path, body and json.dumps(body), headers)
            answer = connection.getresponse()
            return answer.status, json.load(answer)

    def helm(self, *arguments):
        """It sees no cluster but this one."""
        env = {**BARE_ENV, "HOME": self._folder, "KUBECONFIG": self._folder / "kubeconfig"}
        command = [program("helm"), *arguments]
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=PATIENCE_S)
