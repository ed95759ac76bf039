"""The command line and the run directory."""

import json
import os
import pty
import re
import stat
import subprocess
import sys

import pytest

from tests.harness import QUICK, env, fetch

STATUS_KEYS = {"state", "steps", "updates", "episodes", "elapsed_s", "steps_per_s", "return_mean", "restarts", "error"}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_run_leaves_a_directory_that_is_never_overwritten(cli):
    done = cli("run", env("Plain"), *QUICK, "total_steps=320", "env.kwargs.reward=0.5")
    (folder,) = (cli.folder / "runs").iterdir()
    assert done.stdout == "" and re.fullmatch(r"Plain-\d{8}-\d{6}", folder.name)
    assert "event=starting" in done.stderr and "\x1b" not in done.stderr
    expected = {"config.yaml", "metrics.jsonl", "events.jsonl", "summary.json", "checkpoints", "logs", "run.json"}
    assert {path.name for path in folder.iterdir()} == expected | {".lock"}

    status = cli.json("status", folder)
    assert status == json.loads((folder / "summary.json").read_text()) and status.keys() >= STATUS_KEYS
    assert (status["state"], status["steps"], status["return_mean"], status["error"]) == ("finished", 320, 5, None)
    assert re.search(rf"runs/{folder.name} +finished +320", cli("status").stdout)
    assert cli.json("eval", folder, "--episodes", 3)["returns"] == [5, 5, 5]

    before = contents(folder)
    assert "--resume" in cli("run", "CartPole-v1", "--dir", folder, code=2).stderr
    assert contents(folder) == before

    assert "auto" not in (folder / "config.yaml").read_text()
    assert cli.run(folder / "config.yaml").summary["return_mean"] == 5


def test_someone_elses_files_are_not_overwritten(cli):
    (cli.folder / "config.yaml").write_text("env: CartPole-v1  # mine")
    assert "already holds config.yaml" in cli("run", "config.yaml", "--dir", ".", "--resume", code=2).stderr
    assert (cli.folder / "config.yaml").read_text().endswith("# mine")


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["run", "CartPol-v1"], "Did you mean CartPole-v1?"),
        (["run", "no_such_module:Env-v0"], "no module 'no_such_module'"),
        (["run", "missing.py:Env"], "no file"),
        (["run", env("Plian")], "Did you mean Plain?"),
        (["run", "missing.yaml"], "Cannot read missing.yaml"),
        (["run", "CartPole-v1", "algo.gama=1"], "Did you mean algo.gamma?"),
        (["run", "CartPole-v1", "learner.device=cuda:99"], "learner.device is cuda:99"),
        (["run", "CartPole-v1", "--resume"], "--dir"),
        (["run", "--resume", "--dir", "nowhere"], "no run to resume"),
        (["run", "total_steps=5"], "Name an env"),
        (["eval", ".", "episodes=5"], "Write --episodes N"),
        (["status", "."], "holds no run"),
    ],
)
def test_bad_usage_exits_2_and_leaves_nothing(cli, words, expected):
    stderr = cli(*words, code=2).stderr
    assert expected in stderr and "Traceback" not in stderr
    assert not list(cli.folder.iterdir())


def test_http_reports_the_live_run_to_its_owner_only(cli):
    run = cli.start(env("Plain"), *QUICK, "env.kwargs.delay_s=0.002")
    status, address = run.training(), run.address
    assert status.keys() >= STATUS_KEYS and status["learner"]["device"] == "cpu"
    assert all(worker.keys() >= {"id", "pid", "state"} for worker in status["workers"])
    assert cli.json("status", "run")["state"] == "running"
    assert address["url"].startswith("http://127.0.0.1:") and address["token"] not in run.stderr
    assert stat.S_IMODE((run.dir / "http.json").stat().st_mode) == 0o600
    assert fetch(address["url"] + "/healthz") == (200, {"ok": True})
    assert [fetch(address["url"] + "/status", token)[0] for token in (None, "wrong")] == [401, 401]

    port = address["url"].rpartition(":")[2]
    assert "Address already in use" in cli("run", "CartPole-v1", f"http.port={port}", code=2).stderr
    run.stop()
    assert not (run.dir / "http.json").exists()


def test_a_terminal_gets_a_live_panel(cli):
    near, far = pty.openpty()
    words = (env("Plain"), *QUICK, "total_steps=960", "env.kwargs.delay_s=0.002")
    run = cli.start(*words, stderr=far, env={**os.environ, "TERM": "xterm", "COLUMNS": "120"})
    os.close(far)
    screen = b""
    with open(near, "rb", buffering=0) as terminal, pytest.raises(OSError, match="Input/output"):  # noqa: PTH123
        while True:
            screen += terminal.read(4096)
    run.end()
    for expected in ("of 960 steps", "steps/s", "left", "return", "workers", "waiting for", "Finished after 960"):
        assert expected in screen.decode()


def test_the_quick_commands_load_nothing_heavy():
    code = "import sys, asyncrl.cli.commands; print({'torch', 'numpy', 'pydantic', 'aiohttp'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.slow
def test_a_run_that_never_saved_starts_over_and_a_file_imports_its_own_neighbours(cli):
    (cli.folder / "sub").mkdir()
    (cli.folder / "helper.py").write_text("raise ImportError('the wrong one')")
    (cli.folder / "sub/helper.py").write_text("NAME = 'CartPole-v1'")
    (cli.folder / "sub/mine.py").write_text("import gymnasium, helper\ndef make(): return gymnasium.make(helper.NAME)")
    words = ("sub/mine.py:make", *QUICK, "total_steps=32", "workers.max_restarts=0", "--resume")
    assert "typo" in cli.run(*words, "env.kwargs.typo=1", code=1).summary["error"]["message"]
    assert cli.run(*words).summary["state"] == "finished"
