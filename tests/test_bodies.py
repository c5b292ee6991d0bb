"""Request bodies of every size: in the ring, in memory, and in a file."""

import hashlib
import os
import random
import resource
import signal

import pytest
from harness import (
    head,
    open_files,
    process_status,
    read_reply,
    read_to_end,
    wait_for,
)

MIB = 1 << 20


@pytest.fixture
def spills(project):
    folder = project.path / "spills"
    folder.mkdir()
    return folder


def noise(size):
    return random.Random(size).randbytes(size)


def checksum(content):
    return hashlib.sha256(content).hexdigest()


def upload(size):
    return head("/checksum", f"Content-Length: {size}", method="POST")


def spilled(server):
    """The files of bodies that the core and the replicas have open."""
    pids = server.process.pid, *server.replica_pids()
    return [path for pid in pids for path in open_files(pid) if "hotdesk-body" in path]


def test_bodies_on_both_sides_of_each_threshold_arrive_whole(puppet):
    server = puppet.serve()
    for size in *range(7_900, 8_200, 7), 256 << 10, 4 * MIB, 4 * MIB + 1, 9 * MIB:
        content = noise(size)
        assert server.post("/echo", content).body == content
        in_chunks = iter([content[:1000], content[1000:]])
        assert server.post("/checksum", in_chunks).json() == checksum(content)


def test_a_large_body_waits_in_a_file_that_has_no_name(puppet, spills):
    server = puppet.serve(env={"TMPDIR": str(spills)})
    with server.connect(upload(5 * MIB)):
        wait_for(lambda: [path for path in spilled(server) if path.endswith("(deleted)")])
        assert spilled(server)[0].startswith(str(spills))
        assert not list(spills.iterdir())
    wait_for(lambda: not spilled(server))


def test_many_uploads_some_cut_off_leave_nothing_behind(puppet, spills):
    server = puppet.serve("--replicas", "2", env={"TMPDIR": str(spills)})
    contents = [noise(4 * MIB + extra) for extra in (-1, 0, 1, MIB)]
    for _ in range(3):
        replies = [server.later("POST", "/checksum", content) for content in contents * 2]
        for content in contents:
            server.connect(upload(len(content)) + content[:-1]).close()
            server.connect(upload(len(content)) + content).close()
        assert [reply.result().json() for reply in replies] == list(map(checksum, contents)) * 2

    wait_for(lambda: not spilled(server))
    wait_for(lambda: not any(each["running"] for each in server.deployment()["replicas"]))
    assert not list(spills.iterdir())
    assert "error" not in server.log()


@pytest.mark.plain
def test_a_huge_body_never_passes_through_memory_whole(puppet):
    server = puppet.serve()
    pids = server.process.pid, *server.replica_pids()
    before_kib = [process_status(pid, "VmHWM") for pid in pids]
    piece = noise(MIB)
    reply = server.post("/checksum", iter([piece] * 100), {"Content-Length": str(100 * MIB)})
    assert reply.json() == checksum(piece * 100)
    for pid, peak_kib in zip(pids, before_kib, strict=True):
        assert process_status(pid, "VmHWM") - peak_kib < 20 << 10


def test_bodies_spill_sooner_once_many_are_in_memory(puppet):
    server = puppet.serve()
    puppet.hold(server, "a", "block")
    content, replies = noise(4 * MIB), []
    for count in range(1, 21):
        replies.append(server.later("POST", "/checksum", content))
        server.wait_for_counts(waiting=count)
    assert len(spilled(server)) == 4  # Sixteen fill the pool.
    puppet.open("a")
    assert {reply.result().json() for reply in replies} == {checksum(content)}


def test_a_body_in_a_file_survives_its_replica(puppet):
    server = puppet.serve("--retries", "1")
    content = noise(5 * MIB)
    reply = server.later("POST", "/checksum?gate=a", content)
    os.kill(puppet.wait_for("started a"), signal.SIGKILL)
    puppet.wait_for("started a", times=2)
    puppet.open("a")
    assert reply.result().json() == checksum(content)


def test_a_body_over_the_limit_gets_a_413(puppet):
    server = puppet.serve("--max-body-size", "1MiB")
    assert server.post("/checksum", bytes(MIB)).status == 200
    for content in bytes(MIB + 1), bytes(8 * MIB), iter([bytes(MIB), b"x"]):
        reply = server.post("/checksum", content)
        assert reply.status == 413
        assert "1 MiB. --max-body-size" in reply.text


def test_an_unusable_tmpdir_refuses_only_large_bodies(puppet, spills):
    server = puppet.serve(env={"TMPDIR": str(spills / "missing")})
    assert server.post("/checksum", bytes(5 * MIB)).status == 507
    assert server.post("/checksum", iter([bytes(MIB)] * 5)).status == 507
    assert server.post("/checksum", bytes(MIB)).status == 200
    server.wait_for_log("no such file or directory. Set TMPDIR")


def test_a_write_that_fails_halfway_refuses_the_body(puppet):
    server = puppet.serve()
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (6 * MIB, 6 * MIB))
    with server.connect(upload(8 * MIB) + bytes(8 * MIB)) as connection:
        assert read_reply(connection).status == 507
    wait_for(lambda: not spilled(server))
    assert server.post("/checksum", bytes(5 * MIB)).json() == checksum(bytes(5 * MIB))


@pytest.mark.plain
def test_many_requests_leave_memory_and_descriptors_flat(puppet):
    server = puppet.serve("--no-access-log")
    pids = server.process.pid, *server.replica_pids()

    def measure_after(rounds):
        for _ in range(rounds):
            connections = [server.connect(head("/echo") * 100) for _ in range(10)]
            for connection in connections:
                connection.sendall(head("/echo", "Connection: close"))
                assert read_to_end(connection).count(b" 200 OK\r\n") == 101
        return [process_status(pid, "RssAnon") for pid in pids]

    descriptors = [len(open_files(pid)) for pid in pids]
    before_kib, after_kib = measure_after(3), measure_after(20)
    wait_for(lambda: all(len(open_files(p)) <= n for p, n in zip(pids, descriptors, strict=True)))
    # A leak of 32 bytes for each request would come to 630 KiB.
    assert all(b - a < 512 for a, b in zip(before_kib, after_kib, strict=True))


@pytest.mark.plain
def test_the_core_gives_back_what_a_burst_of_bodies_took(puppet):
    server = puppet.serve()
    pid, content = server.process.pid, bytes(3 * MIB)
    server.post("/echo", content)  # Freeing this raises malloc's threshold for using mmap.
    before_kib = process_status(pid, "RssAnon")

    start = head("/echo", f"Content-Length: {len(content) + 1}", method="POST") + content
    uploads = [server.connect(start) for _ in range(12)]
    wait_for(lambda: process_status(pid, "RssAnon") > before_kib + (24 << 10))
    for upload in uploads:
        upload.sendall(b".")
        assert read_reply(upload).status == 200
    wait_for(lambda: process_status(pid, "RssAnon") < 4 << 10, 10)
    for upload in uploads:
        upload.close()


def test_waiting_bodies_leave_descriptors_for_replicas(puppet):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))

    server = puppet.serve("--max-ongoing-requests", "1", preexec_fn=limit)
    _, pid = puppet.hold(server, "busy", method="POST")
    crowd = [server.connect() for _ in range(55)]
    for connection in crowd:
        connection.sendall(head("/echo", f"Content-Length: {5 << 20}", method="POST"))
    refusal = read_reply(crowd[-1])
    assert (refusal.status, "ulimit" in refusal.text) == (503, True)
    os.kill(pid, signal.SIGKILL)
    wait_for(lambda: set(server.replica_pids()) - {pid})
    for connection in crowd:
        connection.close()
