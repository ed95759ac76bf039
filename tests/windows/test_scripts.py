"""A script with no guard, and the files of a run."""

import subprocess
import sys
import threading
import time

from asyncrl.files import replacing
from tests.faulty import order
from tests.harness import Live

SCRIPT = """
import asyncio, asyncrl
from tests.faulty import AwaitedFaulty

asyncio.set_event_loop_policy(asyncio.WindowsSelectorEventLoopPolicy())  # as Jupyter does
settings = {"env": {"count": 2}, "algo": {"rollout_steps": 8, "epochs": 1}, "http": {"enabled": True}}
asyncrl.train(lambda env_index: AwaitedFaulty(env_index), dir="run", **settings)
"""


def test_a_lambda_with_a_coroutine_env_trains_from_a_script_with_no_guard_until_it_is_stopped(cli):
    (cli.folder / "script.py").write_text(SCRIPT)
    with (cli.folder / "stderr.txt").open("wb") as log:
        script = cli.enter_context(subprocess.Popen([sys.executable, "script.py"], stderr=log))
    cli.callback(script.kill)
    run = Live(script, cli.folder / "run", cli.folder / "stderr.txt")
    worker = run.training()["workers"][0]["pid"]
    order(cli.folder, "step raise")
    assert "That env is being rebuilt" in run.event("fault")["report"]
    assert run.training()["workers"][0]["pid"] == worker
    assert cli("stop", "run").stdout.startswith("stopped at step")
    assert run.end(0).summary["checkpoint"]["steps"] == run.summary["steps"]
    assert (cli.folder / "closed-order-1").exists()


def test_a_refused_run_leaves_no_directory(cli):
    assert "Did you mean CartPole-v1" in cli.run("CartPol-v1", code=2).stderr
    assert not (cli.folder / "run").exists()


def test_a_file_is_replaced_once_its_reader_has_closed_it(tmp_path):
    (path := tmp_path / "status.json").write_bytes(b"old")
    reader = path.open("rb")
    threading.Thread(target=lambda: time.sleep(0.1) or reader.close()).start()
    with replacing(path) as file:
        file.write(b"new")
    assert path.read_bytes() == b"new"
