"""The Python client, in this process and against a service, and the example that uses it."""

import contextlib
import http.server
import importlib.metadata
import itertools
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import threading

import pytest
from scenarios import CHECKOUT, PATIENCE_S, REFERENCE
from serving import ENDLESS, QUICK, RIGHT, TOKEN, WRONG, Service, job, until

from harness import Client, MachineError, Result, Task, UsageError
from harness.evaluator import conversation

pytestmark = pytest.mark.slow

EXAMPLE = CHECKOUT / "examples" / "rewards.py"


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("service"), "--max-queue", "4", "-j", "2") as service:
        yield service


@pytest.fixture(scope="module", params=["local", "service"])
def client(request):
    if request.param == "local":
        made = Client(device="cpu", jobs=2, **QUICK)
    else:
        made = Client(request.getfixturevalue("service").url, token=TOKEN, **QUICK)
    with made:
        yield made


def test_one_task_gives_a_result_for_each_case(client):
    rows = client.evaluate(REFERENCE, f"```python\n{RIGHT}```", "dtypes: [fp32, fp64]", allow_torch_only=True)
    assert [(row.case, row.scored, row.time_us) for row in rows] == [
        ("float32", True, None),
        ("float64", True, None),
    ]


def test_a_stream_is_lazy_and_bounded_and_keeps_the_callers_index(client):
    taken, found = [], {}

    def tasks():
        for index in itertools.count():
            taken.append(index)
            yield (REFERENCE, WRONG) if index % 2 else Task(REFERENCE, RIGHT)

    with contextlib.closing(client.evaluate_many(tasks(), in_flight=2)) as stream:
        assert not taken
        for index, (row,) in itertools.islice(stream, 4):
            assert len(taken) - len(found) <= 2
            found[index] = row.status
    assert len(found) == 4
    assert found == {index: "incorrect" if index % 2 else "torch_only" for index in found}


def test_results_come_as_they_finish_and_closing_cancels_the_rest(client):
    stream = client.evaluate_many(
        [Task(REFERENCE, ENDLESS, settings={"timeout": 300}), (REFERENCE, "oops =")]
    )
    index, (row,) = next(stream)
    assert (index, row.status, row.line) == (1, "compile_error", 1)
    stream.close()
    assert client.evaluate(REFERENCE, RIGHT)[0].status == "torch_only"  # the CPU waits for all builds


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (
            Task(REFERENCE, RIGHT, settings={"device": "cpu"}),
            "task 1: settings: 'device' applies to all jobs",
        ),
        ((REFERENCE, None), "task 1: candidate is NoneType"),
        (("reference.py", RIGHT), "task 1: reference is a path"),
        ((REFERENCE, str(EXAMPLE)), "task 1: candidate is a path"),
        ("ab", "task 1: str is no task"),
    ],
)
def test_a_refused_task_loses_none_before_it(client, bad, words):
    stream = client.evaluate_many([(REFERENCE, "oops ="), bad, (REFERENCE, RIGHT)])
    assert next(stream)[0] == 0
    with pytest.raises(UsageError, match=words):
        next(stream)


def test_a_full_queue_only_slows_a_stream(service):
    client = Client(service.url, token=TOKEN, **QUICK)
    ended = [index for index, _ in client.evaluate_many([(REFERENCE, RIGHT)] * 10)]
    assert sorted(ended) == list(range(10))
    assert service.metric('requests_refused_total{code="429"}') > 0


def test_a_lost_reply_makes_no_second_job_and_a_forgotten_job_is_sent_again(service):
    seen = []

    class Relay(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            reply = service.ask("POST", self.path, body).json
            seen.append(self.path.partition("?")[0])
            if len(seen) == 3:
                reply = {"jobs": [], "unknown": json.loads(body)["ids"]}
            if len(seen) > 1:
                self.send_response(200)
                self.end_headers()
                self.wfile.write(json.dumps(reply).encode())

    before = service.metric("jobs_accepted_total")
    with http.server.HTTPServer(("127.0.0.1", 0), Relay) as relay:
        threading.Thread(target=relay.serve_forever, args=(0.02,), daemon=True).start()
        (row,) = Client(f"http://127.0.0.1:{relay.server_port}", token=TOKEN).evaluate(REFERENCE, WRONG)
        relay.shutdown()
    assert row.status == "incorrect"
    assert seen[:5] == ["/v1/jobs", "/v1/jobs", "/v1/poll", "/v1/jobs", "/v1/poll"]
    assert service.metric("jobs_accepted_total") == before + 1


def test_a_wrong_token_or_address_is_named(service, monkeypatch):
    monkeypatch.delenv("KERNELGAUGE_TOKEN", raising=False)
    with pytest.raises(UsageError, match="KERNELGAUGE_TOKEN"):
        Client(service.url)
    with pytest.raises(UsageError, match="no address"):
        Client(service.url.removeprefix("http://"), token=TOKEN)
    with pytest.raises(UsageError, match="refuses the token"):
        Client(service.url, token="wrong").evaluate(REFERENCE, RIGHT)
    with socket.socket() as deaf, pytest.raises(MachineError, match="has not answered"):
        deaf.bind(("127.0.0.1", 0))
        Client(f"http://127.0.0.1:{deaf.getsockname()[1]}", token=TOKEN, patience_s=0.1).evaluate(
            REFERENCE, ""
        )


def python(folder, *arguments):
    env = os.environ | {"PYTHONPATH": str(CHECKOUT), "KERNELGAUGE_TOKEN": TOKEN}
    command = [sys.executable, *arguments]
    return subprocess.check_output(command, cwd=folder, env=env, text=True, timeout=PATIENCE_S)


def test_a_services_client_needs_only_two_small_packages(service, tmp_path):
    for name in ("msgspec", "urllib3"):
        for file in importlib.metadata.files(name):
            if file.parts[0] != ".." and not (link := tmp_path / file.parts[0]).exists():
                link.symlink_to(file.dist.locate_file(file.parts[0]))
    call = f"harness.Client({service.url!r}).evaluate({REFERENCE!r}, {WRONG!r})"
    assert python(tmp_path, "-S", "-c", f"import harness; print({call}[0].status)") == "incorrect\n"


def test_the_example_turns_answers_into_rewards(service, tmp_path):
    files = {"reference.py": REFERENCE, "wrong.py": WRONG, "prose.md": "I cannot do that."}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    wrong, prose = map(json.loads, python(tmp_path, EXAMPLE, *files, "--url", service.url).splitlines())
    assert (wrong["reward"], prose["reward"]) == (0.1, 0.0) and wrong["advantage"] == -prose["advantage"] > 0
    assert wrong["next_prompt"].startswith("Wrong")


def test_only_scored_rows_earn_by_speed_and_faults_of_others_give_no_reward():
    example = runpy.run_path(str(EXAMPLE))
    fast = {"speedup": 4.2, "speedup_low": 4.0, "verdict": "faster"}

    def reward(*statuses, **fields):
        return example["reward"](
            [Result("p", "s", "c", "cuda", "cuda:0", each, **fields) for each in statuses]
        )

    assert (reward("pass", **fast), reward("pass", **fast | {"verdict": "tie"})) == (3, 1)
    assert (reward("fragile", **fast), reward("torch_only", **fast), reward("crash")) == (0.3, 0, 0)
    assert reward("pass", **fast, problem_flaw="constant") is None
    assert {reward(each) for each in ("harness_error", "problem_error", "skipped", "built")} == {None}
    assert (reward("pass", "harness_error"), reward("crash", "harness_error")) == (None, 0)
    assert example["advantages"]([1.0, None, 3.0]) == [-1, 0, 1]


def test_a_task_that_cannot_be_made_loses_none_before_it(client):
    stream = client.evaluate_many(Task(REFERENCE, answer) for answer in ("oops =", None))
    assert next(stream)[0] == 0
    with pytest.raises(UsageError, match="task 1: candidate is NoneType"):
        next(stream)


def test_a_program_ends_on_ctrl_c_whichever_thread_receives_it_and_waits_for_no_build(tmp_path):
    program = f"""
import signal, threading, harness, harness.client
harness.client._POLL_S = 9999
signal.signal(signal.SIGINT, signal.default_int_handler)
client, endless = harness.Client(device="cpu", jobs=3, timeout=9999), ({REFERENCE!r}, {ENDLESS!r})
left_open = client.evaluate_many([endless, ({REFERENCE!r}, "oops =")])
next(left_open)
threading.Timer(0.5, lambda: signal.pthread_kill(threading.get_ident(), signal.SIGINT)).start()
try:
    client.evaluate(*endless)
except KeyboardInterrupt:
    print("interrupted")
"""
    assert python(tmp_path, "-c", program) == "interrupted\n"


def test_a_closed_client_starts_no_processes():
    with Client(device="cpu") as client:
        pass
    with pytest.raises(UsageError, match="closed"):
        client.evaluate(REFERENCE, RIGHT)


def test_a_service_that_cannot_judge_ends_the_wait_whether_or_not_it_has_room(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELGAUGE_CACHE", str(cache := tmp_path / "cache"))
    with Service(tmp_path, "--max-queue", "1") as service:
        cache.rename(tmp_path / "moved")
        cache.touch()
        for pid in service.children():
            os.kill(pid, signal.SIGKILL)
        client = Client(service.url, token=TOKEN, patience_s=2)
        with pytest.raises(MachineError, match="unable to judge for 2 s"):
            client.evaluate(REFERENCE, RIGHT)
        until(lambda: service.ask("POST", "/v1/jobs", job()).code == 202)
        with pytest.raises(MachineError, match="nothing can be judged"):
            client.evaluate(REFERENCE, RIGHT)


def test_a_reference_that_hangs_is_waited_for_twice_and_no_more(monkeypatch):
    hanging = REFERENCE.replace(
        "return x + 1", "while not x.is_meta:\n            pass\n        return x + 1"
    )
    with Client(device="cpu", **QUICK) as client:
        assert client.evaluate(REFERENCE, RIGHT)[0].status == "torch_only"
        with monkeypatch.context() as patch:
            patch.setattr(conversation, "_GRACE_S", 0)
            rows = [client.evaluate(hanging, RIGHT, timeout=5)[0] for _ in range(3)]
        assert [row.status for row in rows] == ["problem_error"] * 3
        assert ["candidates before" in row.message for row in rows] == [False, False, True]
        assert client.evaluate(REFERENCE, RIGHT)[0].status == "torch_only"
