"""The small examples, run as their docstrings say."""

import contextlib
import json
import os
import sqlite3
import subprocess
import sys

import psutil
import pytest

from tests.harness import ROOT, eventually, fetch, need


@pytest.mark.slow
def test_embed_trains_the_corridor_and_walks_it():
    done = subprocess.run([sys.executable, ROOT / "examples/embed.py"], capture_output=True, text=True)
    assert "Reached position 10 in 10 steps" in done.stdout, done.stderr


def test_the_search_prunes_a_hopeless_trial():
    need("optuna")
    done = subprocess.run([sys.executable, ROOT / "examples/search.py", "2"], capture_output=True, text=True)
    assert "lr 1e-06: pruned" in done.stdout and "best: {'lr': 0.001}" in done.stdout, done.stderr


@pytest.mark.slow
def test_the_service_runs_two_at_once_on_its_own_routes(tmp_path):
    command, environment = [sys.executable, ROOT / "examples/service.py", "0"], {**os.environ, "ASYNCRL_TOKEN": "t"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as service:
        try:
            process = psutil.Process(service.pid)
            (port,) = eventually(lambda: [c.laddr.port for c in process.net_connections() if c.status == "LISTEN"])
            url = f"http://127.0.0.1:{port}/runs"
            assert [fetch(f"{url}/{name}", "t", "POST")[0] for name in "aba"] == [201, 201, 409]
            eventually(lambda: all(fetch(f"{url}/{name}/status", "t")[1]["steps"] for name in "ab"))
            assert fetch(f"{url}/a/pause", "t", "POST")[1]["state"] == "paused"
            assert fetch(f"{url}/b/status", "t")[1]["state"] == "running"
            assert [fetch(f"{url}/a/status")[0], fetch(f"{url}/c/status", "t")[0], fetch(f"{url}/a/")[0]] == [
                401,
                404,
                200,
            ]
            assert not any("ASYNCRL_TOKEN" in child.environ() for child in process.children())
        finally:
            service.terminate()
    assert all(json.loads((tmp_path / f"runs/{name}/summary.json").read_text())["checkpoint"] for name in "ab")


@pytest.mark.parametrize(
    ("config", "package", "model"),
    [("ppo-lstm-cartpole", "gymnasium", "lstm"), ("impala-minatar-breakout", "minatar", "CNN over 10x10x4")],
)
def test_the_wrapper_and_the_factory_work_in_their_configs(cli, config, package, model):
    need(package)
    run = cli.run(ROOT / f"configs/{config}.yaml", "total_steps=1024", "workers.count=1")
    assert model in run.event("started")["model"]
    assert run.summary["episodes"] > 0


@pytest.mark.slow
def test_tracking_stores_resolved_settings_and_every_update():
    need("mlflow")
    done = subprocess.run([sys.executable, ROOT / "examples/tracking.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    with contextlib.closing(sqlite3.connect("mlflow.db")) as database:
        settings = dict(database.execute("select key, value from params"))
        steps = [row[0] for row in database.execute("select step from metrics where key = 'entropy' order by step")]
        assert database.execute("select 1 from metrics where key = 'eval/return_mean'").fetchone()
    assert settings["algo.lr"] == "0.001" and "auto" not in settings.values()
    assert steps == list(range(1024, 10_241, 1024))
