"""Everything going wrong at once, and then nothing."""

import contextlib
import http.client
import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor

from harness import head, wait_for

CLIENTS, REQUESTS = 8, 150
SIZES = 0, 100, 9_000, 300_000  # In the ring, fetched, and in several pieces.


def behave_badly(server, chance):
    for _ in range(REQUESTS):
        content = chance.randbytes(chance.choice(SIZES))
        whole = head("/echo", f"Content-Length: {len(content)}", method="POST") + content
        choice = chance.random()
        if choice < 0.01:
            with contextlib.suppress(IndexError, ProcessLookupError):
                how = chance.choice([signal.SIGKILL, signal.SIGTERM])
                os.kill(chance.choice(server.replica_pids()), how)
        elif choice < 0.4:
            held, flood = head("/listen?name=a"), head("/flood?name=a&pieces=20")
            with server.connect(chance.choice([whole, whole[:-1], held, flood])):
                if chance.random() < 0.5:
                    server.get("/-/healthz")
        else:
            with contextlib.suppress(http.client.IncompleteRead):
                reply = server.post("/echo", content)
                assert (reply.status, reply.body) == (200, content) or reply.status == 502


def test_no_answer_is_wrong_and_no_slot_is_lost_while_clients_leave_and_replicas_die(puppet):
    seed = int(os.environ.get("HOTDESK_SEED", random.getrandbits(32)))
    print(f"HOTDESK_SEED={seed}")
    server = puppet.serve("--replicas=3", "--max-ongoing-requests=2", "--retries=1")
    with ThreadPoolExecutor(CLIENTS) as pool:
        chances = [random.Random(seed + client) for client in range(CLIENTS)]
        for client in [pool.submit(behave_badly, server, chance) for chance in chances]:
            client.result()

    def is_at_rest():
        replicas = server.deployment()["replicas"]
        return [(each["state"], each["running"]) for each in replicas] == [("awake", 0)] * 3

    server.wait_for_counts(waiting=0, running=0)
    wait_for(is_at_rest)
    for name in "bcdefg":
        puppet.hold(server, name)
    assert "Traceback" not in server.log()
