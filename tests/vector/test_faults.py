"""Each kind of fault is a marked truncation, and whatever happens nothing is left behind."""

import os
import signal
import subprocess
import sys
import threading
import time

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium.vector import AutoresetMode

import asyncrl
from tests.counting import ENV, LIFE, STEP, TOTAL, episode_length
from tests.faulty import order
from tests.harness import ROOT, TAG, alive, env, eventually, need, read_lines, tagged

FAULTY, AWAITED = env("Faulty", "vector/envs"), env("AwaitedFaulty", "vector/envs")
QUICK = {"count": 2, "step_timeout_s": 1, "restart_backoff_s": 0.1}
ZEROS = np.zeros(4, int)
#: What the report says, and whether the process is lost, and env 0 with it.
MISDEEDS = {
    "raise": ("the simulator lost its licence", False),
    "exit": ("SystemExit", False),
    "nan": ("observation[5] is NaN", False),
    "inf-reward": ("reward is inf", False),
    "shape": ("has shape (1,)", False),
    "four": ("expected 5 values", False),
    "segfault": ("SIGSEGV", True),
    "sleep": ("timed out after 1 s", True),
}


def warmed_up(envs):
    """Finish some episodes, so that repeated faults count as bad luck, and start new ones."""
    for _ in range(3):
        envs.reset()
        while not np.any(envs.step(ZEROS)[2:4]):
            pass
    return envs.reset()[0]


def expect_cut(envs, last, words, cut):
    """The next step must cut the episodes of these envs and no others, and new envs must follow."""
    mode, mask = envs.metadata["autoreset_mode"], np.isin(range(4), cut)
    obs, rewards, terminated, truncated, info = envs.step(ZEROS)
    assert (info["_fault"] == mask).all() and (truncated == mask).all() and not terminated.any()
    assert all(words in report for report in info["fault"][mask]), info["fault"]
    assert not rewards[mask].any()
    assert (obs[~mask, TOTAL] == last[~mask, TOTAL] + 1).all()
    if mode == AutoresetMode.SAME_STEP:
        assert (np.stack(info["final_obs"][mask]) == last[mask]).all()
    else:
        assert (obs[mask] == last[mask]).all()
        if mode == AutoresetMode.NEXT_STEP:
            obs, rewards, terminated, truncated, info = envs.step(ZEROS)
            assert not (rewards[mask].any() or terminated[mask].any() or truncated[mask].any() or "fault" in info)
        else:
            with pytest.raises(gymnasium.error.ResetNeeded):
                envs.step(ZEROS)
            obs = envs.reset(options={"reset_mask": mask.copy()})[0]
    assert (obs[mask, STEP] == 0).all() and (obs[:, ENV] == range(4)).all()
    assert ((obs[:, LIFE] != last[:, LIFE]) == mask).all()


@pytest.mark.parametrize("mode", AutoresetMode)
def test_each_fault_is_a_marked_truncation(mode, tmp_path, caplog, descriptors):
    before = descriptors()
    with asyncrl.make_vec(FAULTY, 4, workers=QUICK, autoreset_mode=mode, dir="kept") as envs:
        envs.call("set_level", 2)
        envs.set_attr("noise", [0.1, 0.2, 0.3, 0.4])
        warmed_up(envs)
        for misdeed, (words, fatal) in MISDEEDS.items():
            envs.reset()
            envs.step(ZEROS)
            last = envs.reset()[0]
            order(tmp_path, f"step {misdeed}", 1)
            expect_cut(envs, last, words, [0, 1] if fatal else [1])
            assert words in caplog.text
        assert envs.get_attr("level") == (2, 2, 2, 2)
        assert envs.get_attr("noise") == (0.1, 0.2, 0.3, 0.4)
    faults = [event for event in read_lines(tmp_path / "kept/events.jsonl") if event["event"] == "fault"]
    assert [(fault["env"], fault["step"]) for fault in faults] == [(1, 1)] * len(MISDEEDS)
    assert "faulty.py" in faults[0]["where"]
    assert "about to touch address 0" in (tmp_path / "kept/logs/worker-0.log").read_text()
    assert all((tmp_path / f"closed-order-{index}").exists() for index in range(4))
    del envs
    assert descriptors() == before


def test_coroutine_envs_fail_alone(tmp_path):
    with asyncrl.make_vec(AWAITED, 4, workers={"step_timeout_s": 1}, autoreset_mode="SameStep") as envs:
        warmed_up(envs)
        for misdeed, words in {
            "raise": "licence",
            "nan": "NaN",
            "cancelled": "Cancelled",
            "await": "timed out",
        }.items():
            last = envs.reset()[0]
            order(tmp_path, f"step {misdeed}", 1)
            expect_cut(envs, last, words, [1])
    assert all((tmp_path / f"closed-order-{index}").exists() for index in range(4))


def test_a_worker_that_is_lost_between_steps_cuts_its_episodes_but_one_that_rests_does_not():
    with asyncrl.make_vec(FAULTY, 4, workers=QUICK) as envs:
        warmed_up(envs)
        pids = envs.get_attr("pid")
        envs.send(ZEROS[:1], [0])
        cpu = [psutil.Process(pid).cpu_times().user for pid in pids]
        time.sleep(1.6)
        assert [psutil.Process(pid).cpu_times().user for pid in pids] == pytest.approx(cpu, abs=0.05)
        assert "fault" not in envs.recv()[4] and envs.get_attr("pid") == pids
        last = envs.reset()[0]
        os.kill(pids[2], signal.SIGKILL)
        expect_cut(envs, last, "SIGKILL", [2, 3])
        os.kill(stopped := envs.get_attr("pid")[2], signal.SIGSTOP)
        # It is woken to show its stack, and may get some steps in before it is ended.
        while "fault" not in (info := envs.step(ZEROS)[4]):
            pass
        assert "stopped" in info["fault"][2] and not alive(stopped)
        last = envs.reset()[0]
        os.kill(envs.get_attr("pid")[2], signal.SIGKILL)
        assert envs.get_attr("level") == (0, 0, 0, 0)
        expect_cut(envs, last, "SIGKILL", [2, 3])


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_a_reset_that_fails_is_tried_again_and_the_step_before_it_stands(mode, tmp_path):
    order(tmp_path, "build raise", 3)
    with asyncrl.make_vec(FAULTY, 4, workers=QUICK, autoreset_mode=mode) as envs:
        order(tmp_path, "reset nan", 0)
        obs, info = envs.reset(seed=5)
        assert np.isfinite(obs).all() and info["_reset_fault"].tolist() == [True, False, False, False]
        assert envs.np_random_seed == (5, 6, 7, 8)
        order(tmp_path, "reset raise", 0)
        while not (result := envs.step(ZEROS))[2][0] | result[3][0]:
            assert "fault" not in result[4]
        if mode == AutoresetMode.SAME_STEP:
            assert result[1][0] > 0 and "fault" not in result[4] and "licence" in result[4]["reset_fault"][0]
        else:
            assert "licence" in envs.step(ZEROS)[4]["fault"][0]
            result = envs.step(ZEROS)
        assert result[0][0, STEP] == 0 and result[0][0, LIFE] != obs[0, LIFE]


def test_an_error_in_a_call_is_the_callers_and_costs_no_env(tmp_path):
    with asyncrl.make_vec(FAULTY, 2) as envs:
        with pytest.raises(gymnasium.error.ResetNeeded):
            envs.step(ZEROS[:2])
        envs.reset()
        with pytest.raises(AttributeError, match="nothing"):
            envs.get_attr("nothing")
        order(tmp_path, "call raise")
        with pytest.raises(RuntimeError, match="licence"):
            envs.call("set_level", 1)
        with pytest.raises(ValueError, match="4 actions for 2 envs"):
            envs.step(ZEROS)
        assert "fault" not in envs.step(ZEROS[:2])[4]
        order(tmp_path, "call kill always")
        with pytest.raises(asyncrl.RunFailed, match="SIGKILL"):
            envs.call("set_level", 1)
    with pytest.raises(gymnasium.error.ClosedEnvironmentError):
        envs.reset()


def test_an_outage_is_waited_out_up_to_its_limit(tmp_path, caplog):
    with asyncrl.make_vec(FAULTY, 4, workers={**QUICK, "outage_timeout_s": 3}, autoreset_mode="SameStep") as envs:
        warmed_up(envs)

        def go_down():
            for index in (0, 1):
                order(tmp_path, "reset raise always", index)

        def come_back():
            eventually(lambda: "envs are down" in caplog.text)
            for index in (0, 1):
                (tmp_path / f"order-{index}").unlink()

        go_down()
        (repair := threading.Thread(target=come_back)).start()
        assert (envs.reset()[0][:, STEP] == 0).all()
        repair.join()
        envs.step(ZEROS)
        eventually(lambda: "The envs are back" in caplog.text)
        go_down()
        for _ in range(2):
            with pytest.raises(asyncrl.RunFailed, match=r"(?s)licence.*outage_timeout_s"):
                envs.reset()
        assert not tagged(os.environ[TAG])


def test_envs_that_cannot_work_are_refused(tmp_path):
    with pytest.raises(asyncrl.ConfigError, match="Did you mean CartPole-v1"):
        asyncrl.make_vec("CartPol-v1", 2)
    with pytest.raises(asyncrl.ConfigError, match="no setting render_mode"):
        asyncrl.make_vec("CartPole-v1", 2, render_mode="human")
    with pytest.raises(asyncrl.ConfigError, match="observation_space of env 1"):
        asyncrl.make_vec([lambda: gymnasium.make("CartPole-v1"), lambda: gymnasium.make("Acrobot-v1")])
    with asyncrl.make_vec(FAULTY, 1, workers={"max_restarts": 0}) as envs:
        envs.reset()
        order(tmp_path, "step raise")
        with pytest.raises(asyncrl.RunFailed, match="max_restarts is 0"):
            envs.step([0])
    order(tmp_path, "build raise always", 1)
    with pytest.raises(asyncrl.RunFailed, match=r"(?s)licence.*never taken a step"):
        asyncrl.make_vec(FAULTY, 2)


@pytest.mark.parametrize("kind", ["Gated", "AwaitedGated"])
async def test_a_slow_env_holds_nobody_up_also_inside_an_event_loop(kind, tmp_path):
    with asyncrl.make_vec(env(kind, "vector/envs"), 3, workers={"count": 3 if kind == "Gated" else 1}) as envs:
        envs.reset()
        envs.send(np.zeros(3, int))
        for action in range(20):
            obs, rewards, *_, info = envs.recv(2)
            assert obs.tolist() == [[1, action], [2, action]] and rewards.tolist() == [1, 1]
            assert info["env_id"].tolist() == info["index"].tolist() == [1, 2]
            envs.send(np.full(2, action + 1), info["env_id"])
        with pytest.raises(gymnasium.error.AlreadyPendingCallError):
            envs.send([0], [0])
        (tmp_path / "open").touch()
        assert envs.recv(3)[0].tolist() == [[0, 0], [1, 20], [2, 20]]
        with pytest.raises(gymnasium.error.NoAsyncCallError):
            envs.recv()


def test_an_interrupt_at_the_worst_moment_leaves_the_envs_usable(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with asyncrl.make_vec(FAULTY, 4, workers={"count": 2}) as envs:
        envs.reset()
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr("asyncrl.vector.pool.Pool._on_reply", interrupt)
            envs.step(ZEROS)
        assert (envs.reset()[0][:, STEP] == 0).all()
        assert (envs.step(ZEROS)[0][:, STEP] == 1).all()


SCRIPT = """
import sys, threading, time, gymnasium, asyncrl
from tests.faulty import start_simulators

class Mine(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1"))
        start_simulators()
    def step(self, action):
        print("a step")
        return *self.env.step(action)[:4], {"lock": threading.Lock(), "note": Note()}
    def close(self):
        open("closed", "w").close()

class Note:
    pass

envs = asyncrl.make_vec(Mine, 1)
envs.reset()
info = envs.step([0])[4]
assert isinstance(info["note"][0], Note) and "lock" in info["lock"][0] and "torch" not in sys.modules
print("ready", flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize("killed", [False, True])
def test_a_script_with_no_guard_leaves_nothing_however_it_ends(killed, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    with subprocess.Popen([sys.executable, "script.py"], text=True, env=environment, **pipes) as script:
        assert script.stdout.readline() == "ready\n", script.stderr.read()
        if killed:
            script.kill()
        errors = script.communicate()[1]
    eventually(lambda: not any(alive(int(pid)) for pid in (tmp_path / "simulators").read_text().split()))
    if not killed:
        assert script.returncode == 0 and (tmp_path / "closed").exists()
        assert "a step" in errors and "'lock' cannot be pickled" in errors and "Traceback" not in errors


@pytest.mark.parametrize("kind", ["MaskedFaulty", "MasksInInfo"])
def test_for_stable_baselines_a_fault_is_a_time_limit_and_no_episode(kind, tmp_path):
    need("stable_baselines3")
    with asyncrl.sb3.make_vec_env(env(kind, "vector/envs"), 2) as envs:
        envs.reset()
        for _ in range(episode_length(0, 1) - 1):
            last = envs.step(ZEROS[:2])[0]
        assert envs.has_attr("action_masks")
        assert np.stack(envs.env_method("action_masks")).tolist() == [[True, True, False]] * 2
        order(tmp_path, "call raise" if kind == "MaskedFaulty" else "step raise", 1)
        assert len(envs.env_method("action_masks")) == 2
        obs, rewards, dones, (ended, cut) = envs.step(ZEROS[:2])
        assert dones.all() and rewards[1] == 0 and obs[1, LIFE] != last[1, LIFE]
        assert ended["episode"]["l"] == episode_length(0, 1) and "fault" not in ended
        assert "licence" in cut["fault"] and cut["TimeLimit.truncated"] and "episode" not in cut
        assert (cut["terminal_observation"] == last[1]).all()
        assert np.all(envs.env_method("action_masks"))


def test_a_worker_that_keeps_crashing_is_split_so_that_the_next_crash_costs_less(tmp_path, caplog):
    def crash():
        lives = envs.reset()[0][:, LIFE]
        envs.step(zeros)
        order(tmp_path, "step segfault", 1)
        envs.step(zeros)
        return np.flatnonzero(envs.reset()[0][:, LIFE] != lives).tolist()

    with asyncrl.make_vec(AWAITED, 8) as envs:  # coroutine envs start in one worker, on any machine
        zeros = np.zeros(8, int)
        envs.set_attr("noise", list(range(8)))
        envs.reset()
        while not np.any(envs.step(zeros)[2:4]):
            pass
        assert [crash() for _ in range(4)] == [[*range(8)]] * 3 + [[0, 1]]
        assert "its 8 envs are shared among 4 workers" in caplog.text
        assert envs.get_attr("noise") == tuple(range(8))
        envs.reset()
        assert envs.step(zeros)[0][:, [ENV, STEP]].tolist() == [[index, 1] for index in range(8)]


def test_an_env_that_keeps_taking_its_worker_down_is_set_apart(tmp_path, caplog):
    with asyncrl.make_vec(AWAITED, 4) as envs:
        warmed_up(envs)
        order(tmp_path, "reset segfault always", 1)
        order(tmp_path, "step segfault", 0)
        envs.send(ZEROS[:1], [0])  # alone, or env 1 might finish a step before the crash
        envs.recv()
        envs.send(ZEROS)
        steps = np.zeros(4)
        while steps[[0, 2, 3]].min() < 20:
            ready = envs.recv()[4]["env_id"]
            steps[ready] += 1
            envs.send(ZEROS[ready], ready)
        assert steps[1] == 1 and "Env 1 keeps taking its worker down" in caplog.text


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_bad_seed_and_use_from_a_fork_are_the_callers_mistakes(caplog):
    with asyncrl.make_vec("CartPole-v1", 1) as envs:
        for seed in (-1, 1.5, ["7"]):
            with pytest.raises(ValueError, match="expected a whole number"):
                envs.reset(seed=seed)
        envs.reset(seed=0)
        if hasattr(os, "fork"):
            if not (pid := os.fork()):
                try:
                    envs.step([0])
                finally:
                    os._exit(7 if "in this fork" in str(sys.exception()) else 0)
            assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 7
        assert envs.step([0])[1] == [1] and not caplog.text
