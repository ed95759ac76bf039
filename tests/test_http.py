"""The HTTP API and the commands that use it, on one live run."""

import json
import signal
import socket
from pathlib import Path
from urllib.parse import urlsplit

import jsonschema
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.faults.common import CENTRAL
from tests.faulty import order
from tests.harness import QUICK, Cli, env, fetch

pytestmark = pytest.mark.xdist_group("http")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with Cli(tmp_path_factory.mktemp("http")) as cli:
        live = cli.start(*CENTRAL, "algo.lr_schedule=constant", "total_steps=1e9")
        live.training()
        yield live
        assert "Traceback" not in live.stop().stderr.replace("  Traceback", "")


def patch(run, values):
    return run.request("/config", "PATCH", json.dumps(values).encode())


def stream(run, route="/events"):
    """A raw connection, with the request sent."""
    url, token = run.address.values()
    connection = socket.create_connection((urlsplit(url).hostname, urlsplit(url).port), 30)
    connection.sendall(f"GET {route} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {token}\r\n\r\n".encode())
    return connection


def test_every_documented_route_answers_as_documented_and_guards_itself(run):
    url, paths = run.address["url"], fetch(run.address["url"] + "/openapi.json")[1]["paths"]
    listed = (
        "/ /healthz /status /metrics /events /stacks /openapi.json /pause /unpause /checkpoint /stop /config /history"
    )
    assert paths.keys() == {*listed.split(), "/workers/{id}/restart", "/curves", "/view", "/ending"}
    for path, operations in paths.items():
        ((method, operation),) = operations.items()
        route, method, body = (
            path.replace("{id}", "1"),
            method.upper(),
            b'{"max_time_s": null}' if path == "/config" else None,
        )
        refusals = [fetch(url + route, run.address["token"], method, body, {"Origin": "http://elsewhere.example"})]
        if operation["security"]:
            refusals += [fetch(url + route, token, method, body) for token in (None, "wrong")]
        assert [code for code, _ in refusals] == [403, 401, 401][: len(refusals)]
        for _, answer in refusals:
            jsonschema.validate(answer, operation["responses"]["4XX"]["content"]["application/json"]["schema"])
        assert bool(operation["security"]) == (path not in ("/", "/healthz", "/openapi.json"))
        if path not in ("/events", "/stop", "/ending"):  # those have tests of their own
            code, answer = run.request(route, method, body)
            (content,) = operation["responses"]["200"]["content"].values()
            assert code == 200, answer
            jsonschema.validate(answer, content.get("schema", {"type": "string"}))


@pytest.mark.parametrize(
    ("route", "method", "body", "code", "reason"),
    [
        ("/nowhere", "GET", None, 404, "Not Found"),
        ("/curves?axis=sideways", "GET", None, 400, "steps or elapsed_s"),
        ("/curves?from=nan&to=1", "GET", None, 400, "two numbers"),
        ("/pause", "GET", None, 405, "Not Allowed"),
        ("/workers/2/restart", "POST", None, 404, "no such worker"),
        ("/workers/-1/restart", "POST", None, 404, "no such worker"),
        ("/workers/x/restart", "POST", None, 404, "no such worker"),
        ("/config", "PATCH", b"lr=1", 400, "not JSON"),
        ("/config", "PATCH", b"\xff", 400, "not JSON"),
        ("/config", "PATCH", b"[" * 10_000, 400, "not JSON"),
        ("/config", "PATCH", b"[1]", 400, "should be an object"),
        ("/config", "PATCH", b" " * 20_000, 413, "16384"),
        ("/config", "PATCH", b'{"algo.lr": 0.5, "env.id": "os:system"}', 400, "env.id: cannot be changed"),
        ("/config", "PATCH", b'{"algo.lr": "${env:HOME}"}', 400, "should be a number"),
        ("/config", "PATCH", b'{"algo.lr": NaN}', 400, "finite"),
        ("/config", "PATCH", b'{"algo.lr": 0.5, "total_steps": -1}', 400, "total_steps"),
        ("/config", "PATCH", b'{"algo.lr": true}', 400, "should be a number"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_request_gets_a_reason_and_changes_nothing(run, route, method, body, code, reason):
    before = (run.dir / "config.yaml").read_text()
    status, answer = run.request(route, method, body)
    assert status == code and reason in answer["error"]
    assert (run.dir / "config.yaml").read_text() == before


def test_changes_take_effect(run):
    assert patch(run, {"algo.lr": 2e-4, "workers.step_timeout_s": 2}) == (
        200,
        {"algo.lr": 2e-4, "workers.step_timeout_s": 2},
    )
    run.until(lambda status: status["metrics"]["lr"] == 2e-4)
    seen = len(run.events("fault"))
    order(run.dir.parent, "step sleep")
    assert "timed out after 2 s" in run.event("fault", after=seen)["message"]
    assert "algo.lr was 0.001 and is now 0.0002" in run.events("config")[-1]["message"]


def test_a_requested_restart_is_no_fault(run):
    before = run.training()
    assert run.request("/workers/0/restart", "POST")[0] == 200
    run.until(lambda status: status["workers"][0]["pid"] != before["workers"][0]["pid"])
    assert run.training()["restarts"] == before["restarts"] and (run.dir.parent / "closed-order-0").exists()


def test_events_stream_and_a_client_that_never_reads_holds_up_nothing(run):
    with stream(run) as deaf, stream(run) as listener, listener.makefile() as lines:
        deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
        events = (json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: "))
        assert next(events)["event"] == "started"
        updates = [next(event for event in events if event["event"] == "update")["updates"] for _ in range(30)]
        assert updates == list(range(updates[0], updates[0] + 30))
    run.training()


def test_metrics_history_and_the_limit_match_the_run(run):
    before = run.until(lambda status: status["bottleneck"])
    samples = {
        (s.name, *s.labels.values()): s.value
        for f in text_string_to_metric_families(run.request("/metrics")[1])
        for s in f.samples
    }
    assert before["steps"] <= samples["asyncrl_steps_total",] <= run.status()["steps"]
    assert samples["asyncrl_state", "running"] == 1 and samples["asyncrl_worker_steps", "1"] > 0
    steps = run.request("/history")[1]["steps"]
    assert steps[0] == 32 and steps[-1] >= before["steps"] and steps == sorted(set(steps)) and len(steps) <= 1001


def test_status_answers_with_the_learner_frozen(run):
    pid = run.training()["learner"]["pid"]
    run.kill(pid, signal.SIGSTOP)
    status = run.until(lambda status: "the learner is in" in status["waiting_for"] and " for " in status["waiting_for"])
    run.kill(pid, signal.SIGCONT)
    assert status["state"] == "running"


@pytest.mark.slow
def test_the_commands_steer_a_run_and_changes_survive_a_requeue(cli):
    command = (env("Plain"), *QUICK, "env.kwargs.delay_s=0.005", "algo={lr: 1e-3, lr_schedule: constant}", "--resume")
    run = cli.start(*command)
    assert run.until(lambda status: status["updates"] > 10 and status["bottleneck"])["bottleneck"]["limit"] == "envs"
    assert cli("pause", "run").stdout == "paused\n"
    assert Path(cli("checkpoint", "run").stdout.strip()).exists()
    assert cli("set", "run", "algo.lr=2e-4").stdout == "algo.lr=0.0002\n"
    assert "Did you mean algo.lr?" in cli("set", "run", "algo.rl=1", code=2).stderr
    assert cli("unpause", "run").stdout == "running\n"
    with stream(run) as listener, listener.makefile() as lines:
        assert cli("stop", "run").stdout.startswith("stopped at step")
        assert [line for line in lines if line.startswith("event: ")][-1] == "event: stopped\n"
    steps = run.end(0).summary["steps"]

    run = cli.start(*command)
    assert run.training()["metrics"]["lr"] == 2e-4
    cli("set", "run", f"total_steps={steps}")
    assert run.end(0).summary["state"] == "finished"
    assert "not live" in cli("pause", "run", code=1).stderr
