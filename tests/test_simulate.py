"""`hotdesk simulate`: its answers, and the logs that it reads."""

import gzip
import json
import subprocess
from datetime import datetime, timedelta

import pytest
from harness import HOTDESK, PATIENCE_S, process_status, wait_for

EVENING = datetime(2026, 1, 31, 23, 59, 50)  # Some traces cross midnight, and a month's end.
ONE_SEAT = ("--gpus", "1", "--share", "1", "--load", "10")


def entry(arrived_s, *, queue_s=0.0, run_s=1.0, app="shop", deployment="Model", status=200):
    ended = EVENING + timedelta(seconds=arrived_s + queue_s + run_s)
    return {
        "time": ended.isoformat(timespec="milliseconds") + "Z",
        "client": "10.0.0.7",
        "method": "POST",
        "target": '/predict?q={"a"}&queue_ms=9',
        "status": status,
        "bytes": 12,
        "queue_ms": queue_s * 1000,
        "run_ms": run_s * 1000,
        "app": app,
        "deployment": deployment,
        "request_id": "r1",
    }


def as_json(fields):
    return json.dumps(fields, ensure_ascii=False, separators=(",", ":"))


def as_text(fields):
    return (
        "{time} {client} {request} {status} bytes={bytes} queue_ms={queue_ms:.3f} "
        'run_ms={run_ms:.3f} app="{app}" deployment="{deployment}" request_id="{request_id}"'
    ).format(**fields, request=json.dumps(f"{fields['method']} {fields['target']}"))


def log_of(entries, form=as_text):
    return "".join(form(fields) + "\n" for fields in entries)


# On one seat these wait 10 s for the load, then 11 s and 12 s behind the first, then not at all.
ENTRIES = [
    entry(0, run_s=2, app="café🙂"),
    entry(1, queue_s=1, run_s=2, app="café🙂"),
    entry(2, queue_s=2, app="café🙂"),
    entry(60, app="café🙂"),
]


def simulate(project, *arguments):
    done = project.hotdesk("simulate", *arguments, "--json")
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)


def replay(project, content, *arguments):
    project.write("server.log", content if isinstance(content, bytes) else content.encode())
    return simulate(project, "server.log", *(arguments or ONE_SEAT))


def assert_is_entries(answer):
    (deployment,) = answer["runs"][0]["deployments"]
    assert (deployment["name"], deployment["requests"]) == ("café🙂/Model", 4)
    assert deployment["wait_s"] == {"p50": 10, "p99": 12, "max": 12}
    assert answer["span_s"] == 60


def test_a_day_of_twenty_apps_needs_five_gpus(project):
    (run,) = simulate(project, "--seed", "1", "--gpus", "5")["runs"]
    assert len(run["deployments"]) == 20
    assert run["requests"] == pytest.approx(20 * 86400 / 11 * 1.5, rel=0.1)
    assert run["refused"] == 0
    assert run["wait_s"]["p99"] < 15


def test_a_seed_replays_its_trace(project):
    first, again, other = (
        simulate(project, "--seed", seed, "--hours", "0.5", "--gpus", "3") for seed in "778"
    )
    assert first == again != other


def test_with_no_count_it_finds_the_fewest_gpus_that_meet_the_goal(project):
    steady = [entry(i, run_s=0.9, app=app) for i in range(600) for app in "abc"]
    answer = replay(project, log_of(steady), "--share", "1", "--load", "1", "--p99", "2")
    assert [run["gpus"] for run in answer["runs"]] == [1, 2, 3]
    assert [run["swaps"] > 0 for run in answer["runs"]] == [True, True, False]
    assert answer["fewest_gpus"] == answer["runs"][-1]["gpus_used"]["peak"] == 3

    table = project.hotdesk("simulate", "server.log", "--share=1", "--load=1", "--p99=2").stdout
    assert "1800 requests to 3 deployments, over 10.0 minutes" in table
    assert table.endswith("A p99 wait of at most 2 s is met on 3 GPUs, and on no fewer.\n")


def test_a_range_has_a_row_for_each_count_that_a_server_would_start_on(project):
    answer = replay(project, log_of(ENTRIES), "--gpus", "1-4", "--share", "2", "--load", "1")
    assert [run["gpus"] for run in answer["runs"]] == [2, 3, 4]
    assert answer["fewest_gpus"] == 2


def test_a_search_ends_when_more_gpus_cannot_help(project):
    assert replay(project, log_of(ENTRIES[:1]), "--p99", "1")["fewest_gpus"] is None
    assert "not met on 1 GPU, and more would go unused" in (
        project.hotdesk("simulate", "server.log", "--p99", "1").stdout
    )


def test_a_search_goes_past_a_gpu_that_is_too_few_for_another_replica(project):
    steady = [entry(i, run_s=0.9, app=app) for i in range(600) for app in "ab"]
    answer = replay(project, log_of(steady), "--share", "2", "--load", "1", "--p99", "2")
    assert answer["fewest_gpus"] == 4


def test_min_replicas_have_loaded_before_the_trace_begins(project):
    answer = replay(project, log_of(ENTRIES[:1]), "--min-replicas", "1")
    assert answer["runs"][0]["wait_s"]["max"] == 0


def test_requests_run_side_by_side_up_to_the_concurrency(project):
    answer = replay(project, log_of([entry(0)] * 5), *ONE_SEAT, "--concurrency", "4")
    assert answer["runs"][0]["wait_s"] == {"p50": 10, "p99": 11, "max": 11}


@pytest.mark.parametrize(
    ("flags", "starts", "wakes", "peak_gb"),
    [((), 2, 2, 14), (("--memory", "5GB"), 4, 0, 1), (("--no-parking",), 4, 0, 1)],
)
def test_parking_saves_starts_and_costs_host_memory(project, flags, starts, wakes, peak_gb):
    turns = [entry(100 * i, app="ab"[i % 2]) for i in range(4)]
    (run,) = replay(project, log_of(turns), *ONE_SEAT, *flags)["runs"]
    assert (run["swaps"], run["starts"], run["wakes"]) == (3, starts, wakes)
    assert run["peak_host_bytes"] == peak_gb * 10**9


def test_the_budget_keeps_the_servers_headroom(project):
    turns = [entry(100 * i, app="ab"[i % 2]) for i in range(4)]
    (run,) = replay(project, log_of(turns), *ONE_SEAT, "--memory", "14GB")["runs"]
    assert run["peak_host_bytes"] <= 0.95 * 14e9


def test_events_say_what_the_planner_did(project):
    turns = [entry(0, app="a"), entry(3700, app="b")]
    events = replay(project, log_of(turns), *ONE_SEAT, "--events")["events"]
    assert events[0]["time_s"] == 0
    assert "a/Model" in events[0]["text"]

    table = project.hotdesk("simulate", "server.log", *ONE_SEAT, "--events").stdout
    assert table.startswith(f"00:00:00.000  {events[0]['text']}\n")
    assert "\n01:01:40.000  b/Model" in table


def test_it_replays_what_a_server_logged(project):
    project.write(
        "main.py",
        """
        from ray import serve

        @serve.deployment
        class Model:
            def __call__(self, request):
                return "ok"

        app = Model.bind()
        """,
    )
    server = project.serve("main:app")
    for path in "/", '/"quoted"\\', "/?app={}":
        server.get(path)
    wait_for(lambda: server.log().count("queue_ms") == 3)
    (deployment,) = replay(project, server.log())["runs"][0]["deployments"]
    assert (deployment["name"], deployment["requests"]) == ("default/Model", 3)


def docker_wrapped(line):
    return json.dumps({"log": line + "\n", "stream": "stdout", "time": "2026-03-01T00:00:00.1Z"})


@pytest.mark.parametrize("form", [as_text, as_json])
@pytest.mark.parametrize(
    "wrap",
    [
        "{}".format,
        "\x1b[36mweb-1  |\x1b[0m {}".format,
        "[pod/web-7d9/hotdesk] 2026-03-01T00:00:00.123456789Z {}".format,
        "2026-03-01T00:00:00.123456789Z stdout F {}".format,
        docker_wrapped,
    ],
    ids=["bare", "compose", "kubectl", "containerd", "docker"],
)
def test_what_a_log_collector_adds_is_passed_over(project, form, wrap):
    assert_is_entries(replay(project, log_of(ENTRIES, lambda fields: wrap(form(fields)))))


@pytest.mark.parametrize("form", [as_text, as_json])
@pytest.mark.parametrize(("mark", "newline"), [("\ufeff", "\r\n"), ("\0\0\0", "\r")])
def test_utf8_with_any_line_ending_will_do(project, form, mark, newline):
    text = mark + log_of(ENTRIES, form).rstrip().replace("\n", newline)
    assert_is_entries(replay(project, text.encode()))


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32"])
def test_a_wide_encoding_is_an_error_even_beside_a_good_log(project, encoding):
    project.write("good.log", log_of(ENTRIES))
    project.write("wide.log", log_of(ENTRIES).encode(encoding))
    done = project.hotdesk("simulate", "good.log", "wide.log")
    assert (done.returncode, done.stdout) == (1, "")
    assert "wide.log, line 1 has NUL bytes" in done.stderr and "Save it as UTF-8" in done.stderr


@pytest.mark.parametrize("form", [as_text, as_json])
def test_binary_output_of_an_app_costs_no_request_and_gets_a_warning(project, form):
    log = log_of(ENTRIES[:1], form) + '{"\0\x1a 50%\r' + log_of(ENTRIES[1:], form)
    project.write("server.log", log.encode())
    done = project.hotdesk("simulate", "server.log", *ONE_SEAT, "--json")
    assert "warning: server.log, line 2 has NUL bytes" in done.stderr
    assert_is_entries(json.loads(done.stdout))


def test_the_rest_of_a_long_line_is_passed_over(project):
    log = " " * (64 << 10) + log_of([entry(70)]) + log_of(ENTRIES)
    assert_is_entries(replay(project, log))


def test_a_line_of_any_length_takes_no_more_memory():
    with subprocess.Popen(
        [HOTDESK, "simulate", "-", *ONE_SEAT, "--json"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as command:
        piece = b"x" * (1 << 20)
        command.stdin.write(piece)
        before_kib = process_status(command.pid, "VmHWM")
        command.stdin.writelines([piece] * 32)
        grown_kib = process_status(command.pid, "VmHWM") - before_kib
        answer, _ = command.communicate(f"\n{log_of(ENTRIES)}".encode(), PATIENCE_S)
    assert grown_kib < 8 << 10
    assert_is_entries(json.loads(answer))


def test_a_hole_longer_than_a_line_costs_no_request(project):
    assert_is_entries(replay(project, "\0" * (1 << 20) + log_of(ENTRIES)))


def test_other_lines_and_the_order_of_lines_make_no_difference(project):
    others = [
        b"hotdesk: serving on http://127.0.0.1:8000\n\n",
        b'{"level": "info", "message": "queue_ms is high"}\n',
        b"\xff\xfe not text " + b"x" * 200_000 + b"\n",
        log_of([entry(5, app="", deployment="", status=404)]).encode(),
    ]
    ours = log_of(ENTRIES[:1:-1], as_json).encode() + log_of(ENTRIES[:2]).encode()
    assert_is_entries(replay(project, b"".join(others) + ours))


def test_times_may_have_been_rewritten_in_another_zone(project):
    times = ["01-31T23:59:52Z", "02-01 05:29:54+05:30", "01-31T18:59:55.0-0500", "02-01T00:00:51Z"]
    entries = [fields | {"time": f"2026-{t}"} for fields, t in zip(ENTRIES, times, strict=True)]
    for form in as_text, as_json:
        assert_is_entries(replay(project, log_of(entries, form)))


def test_a_target_need_not_be_utf8(project):
    assert_is_entries(replay(project, log_of(ENTRIES).encode().replace(b"predict", b"pr\xe9dict")))


def test_several_logs_and_standard_input_are_merged(project):
    project.write("a.log", log_of(ENTRIES[1::2]))
    done = subprocess.run(
        [HOTDESK, "simulate", project.path / "a.log", "-", *ONE_SEAT, "--json"],
        input=log_of(ENTRIES[::2]).encode(),
        stdout=subprocess.PIPE,
        check=True,
    )
    assert_is_entries(json.loads(done.stdout))


def test_a_request_that_never_ran_takes_its_deployments_mean_time(project):
    entries = [entry(0, run_s=2), entry(1, run_s=0, status=503), entry(2, run_s=4)]
    assert replay(project, log_of(entries))["runs"][0]["wait_s"]["max"] == 10 + 2 + 3 - 2


@pytest.mark.parametrize(
    "line",
    [
        as_text(entry(70))[:-22],
        as_json(entry(70))[:-22],
        as_text(entry(70)).replace("run_ms=1000.000", "run_ms=-1"),
        as_text(entry(70)).replace("run_ms=1000.000", "run_ms=1000,5"),
        as_json(entry(70) | {"run_ms": 1e300}),
        as_json([entry(70), entry(71)]),
        as_json(entry(70) | {"time": "31/01/2026 10:00"}),
    ],
)
def test_a_damaged_line_is_left_out_with_a_warning(project, line):
    project.write("server.log", (log_of(ENTRIES).replace("\n", "\r\n") + line).encode())
    done = project.hotdesk("simulate", "server.log", *ONE_SEAT, "--json")
    assert "server.log, line 5: left out a request that is cut off or damaged" in done.stderr
    assert_is_entries(json.loads(done.stdout))


def test_columns_line_up_by_width_on_the_terminal_in_any_locale(project):
    names = {"\u6a21\u578b": 4, "e\u0301": 1, "ab": 2}
    project.write("server.log", log_of(entry(0, app=name) for name in names).encode())
    table = project.hotdesk("simulate", "server.log", "--gpus", "1", env={"LC_ALL": "C"}).stdout
    for name, width in names.items():
        assert f"\n{name}/Model{' ' * (6 - width)}1 " in table


def test_a_name_cannot_drive_the_terminal(project):
    project.write("server.log", log_of([entry(0, app="\x1b[2J")], as_json))
    table = project.hotdesk("simulate", "server.log", "--gpus", "1", "--events").stdout
    assert "[2J/Model" in table
    assert "\x1b" not in table


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"", "found no line of hotdesk's access log"),
        (b'127.0.0.1 - - [31/Jan/2026:10:00:00 +0000] "GET / HTTP/1.1" 200 5\n', "found no line"),
        (gzip.compress(log_of(ENTRIES).encode()), "pipe it through zcat"),
        (log_of(entry(0, app=i) for i in range(1001)), "line 1001: a trace has at most 1000 dep"),
    ],
    ids=["empty", "foreign", "compressed", "too-many"],
)
def test_a_log_that_cannot_be_replayed_is_an_error(project, content, complaint):
    project.write("server.log", content)
    done = project.hotdesk("simulate", "server.log")
    assert (done.returncode, done.stdout) == (1, "")
    assert complaint in done.stderr and "server.log" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "complaint"),
    [
        ("", 2, "name a log to replay"),
        ("missing.log", 1, "cannot read missing.log: No such file"),
        (".", 1, "cannot read .: Is a directory"),
        ("server.log --rate 3", 2, "--rate is for a generated trace"),
        ("--seed 1 --gpus 5-2", 2, "--gpus takes a count or a range"),
        ("--seed 1 --gpus 65", 2, "from 1 to 64"),
        ("--seed 1 --events", 2, "--events needs one count"),
        ("--seed 1 --share 1.5", 2, "a part of one GPU or a whole number"),
        ("--seed 1 --min-replicas 3 --max-replicas 2", 2, "--min-replicas is 3, but"),
        ("--seed 1 --model-memory 20GB", 2, "--gpu-memory is only 16 GB"),
        ("--seed 1 --model-memory 6", 2, "such as 24GB"),
        ("--seed 1 --memory 64", 2, "--memory is 64 bytes"),
        ("--seed 1 --hours 0.001 --quiet 1e7", 1, "this seed gives no request"),
        ("--seed 1 --rate 1e6", 1, "at most 10000000 requests"),
        ("--seed 1 --hours 1 --share 4 --gpus 1-2", 1, "app1"),
    ],
)
def test_what_makes_no_sense_is_refused(project, arguments, status, complaint):
    done = project.hotdesk("simulate", *arguments.split())
    assert (done.returncode, done.stdout) == (status, "")
    assert complaint in done.stderr
