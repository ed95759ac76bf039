"""Faults of the learner and of the inference server."""

import signal

import pytest
import torch

from asyncrl.policy.saved import read_tensors
from asyncrl.storage import checkpoints
from tests.faults.common import CENTRAL, FAULTY, source_line
from tests.harness import QUICK, env, read_lines


@pytest.mark.slow
def test_a_learner_frozen_at_its_first_update_is_shown_and_replaced(cli):
    """Story S2."""
    (cli.folder / "learner-hang").touch()
    run = cli.run(*FAULTY, "learner.timeout_s=4", "total_steps=64")
    (fault,) = run.events("fault")
    assert (
        "learner" in fault["who"] and "PyDLL" in source_line(fault["where"]) and "learner.timeout_s" in fault["advice"]
    )
    assert (run.summary["steps"], run.summary["restarts"]) == (64, 1)


def test_a_lost_learner_goes_back_to_the_checkpoint_and_only_saved_progress_renews_its_budget(cli):
    run = cli.start(*CENTRAL, "learner.max_restarts=1", "learner.timeout_s=4")
    for count, misdeed in enumerate(("hang", "segfault")):
        run.training()
        cli("checkpoint", "run")
        run.training()
        (cli.folder / f"learner-{misdeed}").touch()
        restored = run.event("restored", after=count)
        assert restored["steps"] == run.events("checkpoint")[-1]["steps"]
        assert f"{restored['steps_lost']:,} steps were lost" in restored["message"]
    run.kill(run.training()["learner"]["pid"])
    assert "SIGSEGV" in run.end(1).summary["error"]["message"]

    set_aside = read_lines(run.dir / "metrics.set-aside.jsonl")
    assert 32 * len(set_aside) == sum(event["steps_lost"] for event in run.events("restored"))
    assert [row["steps"] for row in run.metrics] == list(range(32, 32 * len(run.metrics) + 1, 32))
    versions = [row["policy_version"] for row in (*run.metrics, *set_aside)]
    assert len(set(versions)) == len(versions)


def test_the_inference_server_is_replaced_and_no_worker_is_blamed(cli):
    run = cli.start(*CENTRAL, "learner.timeout_s=4", "workers.step_timeout_s=2")
    before = run.training()
    for count, number in enumerate((signal.SIGKILL, signal.SIGSTOP)):
        run.kill(run.training()["inference"]["pid"], number)
        assert run.event("fault", after=count)["who"] == "the inference server"
    after = run.training()
    assert [worker["pid"] for worker in after["workers"]] == [worker["pid"] for worker in before["workers"]]
    assert run.stop().summary["restarts"] == 2


def test_a_non_finite_update_is_undone_and_a_run_of_them_is_fatal(cli):
    run = cli.start(*FAULTY)
    run.training()
    (cli.folder / "learner-nan").touch()
    assert "That update was undone" in run.event("fault")["report"]
    assert run.training()["restarts"] == 0
    (cli.folder / "learner-nan-always").touch()
    assert run.end(1).summary["error"]["kind"] == "non_finite"
    checkpoint = checkpoints.find(run.dir)[0]
    assert checkpoint.meta["progress"]["steps"] == run.metrics[-1]["steps"]
    assert all(torch.isfinite(tensor).all() for tensor in read_tensors(checkpoint).values())


@pytest.mark.slow
def test_running_out_of_memory_ends_the_run_once_and_saves_it(cli):
    run = cli.start(*FAULTY)
    run.training()
    (cli.folder / "learner-raise").touch()
    summary = run.end(1).summary
    assert "CUDA out of memory" in summary["error"]["message"] and "minibatch_size" in summary["error"]["advice"]
    assert summary["restarts"] == 0 and summary["checkpoint"]["steps"] == summary["steps"]


@pytest.mark.slow_after_first
@pytest.mark.parametrize("failing", ["self.training", "torch.is_inference_mode_enabled()"], ids=["learning", "acting"])
def test_an_error_in_the_users_model_is_the_only_error(cli, failing):
    """Story S5."""
    (cli.folder / "net.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Module):\n"
        "    def __init__(self, space):\n"
        "        super().__init__()\n"
        "    def forward(self, x):\n"
        f"        if {failing}:\n"
        "            raise NotImplementedError('this convolution is not supported here')\n"
        "        return x\n"
    )
    run = cli.run(env("Plain"), *QUICK, "model.encoder=net.py:Net", "workers.count=2", code=1)
    assert run.summary["error"]["where"].endswith("net.py:7") and run.stderr.count("Traceback") == 1
    assert not run.events("fault") and bool(run.events("started")) == (failing != "self.training")


@pytest.mark.slow
def test_a_nan_from_the_model_never_reaches_the_env(cli):
    (cli.folder / "net.py").write_text(
        "import torch\nclass Net(torch.nn.Identity):\n    def forward(self, x):\n        return x.sqrt()\n"
    )
    error = cli.run("Pendulum-v1", *QUICK, "model.encoder=net.py:Net", code=1).summary["error"]
    assert error["phase"] == "policy" and "the model gave a NaN" in error["message"]
