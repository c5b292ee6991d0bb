"""A Serve deployment that stands for a model. Its builder's arguments say how large it is."""

import asyncio
import mmap
import os
import subprocess
import threading
import time
from pathlib import Path

from ray import serve
from starlette.responses import StreamingResponse


@serve.deployment(ray_actor_options={"num_cpus": 0}, max_ongoing_requests=1)
class Model:
    def __init__(self, mebibytes=0, load_s=0, host_mebibytes=0, fifo=None):
        if fifo:
            threading.Thread(target=self.send_to_core, args=[fifo], daemon=True).start()
        time.sleep(load_s)
        if Path("no-weights").exists():
            raise FileNotFoundError("the weights")
        self.host_weights = b"w" * (host_mebibytes << 20)
        self.calls, self.workspace, self.leaked = 0, b"", []
        if mebibytes:
            import toy_gpu

            self.gpu = toy_gpu
            for device in range(toy_gpu.device_count()):
                toy_gpu.load_weights(mebibytes, device)

    async def __call__(self, request):
        query = request.query_params
        self.calls += 1
        if "stream" in query:
            return StreamingResponse(self.tick())
        if "workspace" in query and not self.workspace:
            self.workspace = b"w" * (int(query["workspace"]) << 20)
        if "leak" in query:
            self.leaked.append(b"l" * (int(query["leak"]) << 20))
        if "scratch" in query:
            _scratch = b"s" * (int(query["scratch"]) << 20)
        if "leak_file" in query:
            self.leaked.append(os.memfd_create("leak"))
            os.posix_fallocate(self.leaked[-1], 0, int(query["leak_file"]) << 20)
        if "leak_shared" in query:
            self.leaked.append(mmap.mmap(-1, int(query["leak_shared"]) << 20))
            while self.leaked[-1].tell() < len(self.leaked[-1]):
                self.leaked[-1].write(b"s" * (1 << 20))
        if "grow" in query:
            self.gpu.load_weights(int(query["grow"]))
        if "cuda_error" in query:
            self.gpu.break_context()
        if hasattr(self, "gpu"):
            self.gpu.run_kernel(0)
        if "heartbeat" in query:
            threading.Thread(target=self.beat, daemon=True).start()
        if "job" in query:
            threading.Thread(target=self.work, args=[query["job"]], daemon=True).start()
        if "gate" in query:
            Path(f"at-{query['gate']}").touch()
            while not Path(query["gate"]).exists():
                await asyncio.sleep(0.005)
        time.sleep(float(query.get("work_s", 0)))
        devices = os.environ["CUDA_VISIBLE_DEVICES"]
        return {"pid": os.getpid(), "calls": self.calls, "devices": devices}

    def send_to_core(self, fifo):
        """Sends a control message for each word that is written to the pipe, in any state."""
        from hotdesk.worker import _control

        while True:
            for op in Path(fifo).read_text().split():
                _control.send(op, why="was asked to", error="it was asked to")
            Path("sent").touch()

    def beat(self):
        while True:
            time.sleep(0.1)

    def work(self, job):
        """Goes on after the reply, until a file says that it may end."""
        if job == "child":
            subprocess.run(["nice", "sh", "-c", "until [ -e job-may-end ]; do :; done"], check=True)
        while not Path("job-may-end").exists():
            if job == "kernels":
                self.gpu.run_kernel(0.2)
        Path(f"{job}-is-done").touch()

    async def tick(self):
        while True:
            yield b"tick\n"
            await asyncio.sleep(0.01)


def build(arguments):
    return Model.bind(**arguments)
