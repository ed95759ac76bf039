"""Relabelled goals, from an env's `compute_reward` through the real drivers to what the replay gives."""

import json
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

import asyncrl
from asyncrl import Config, ConfigError
from asyncrl.algorithms import load_algorithm
from asyncrl.envs.describe import describe_env
from asyncrl.envs.goals import RELABELS, Goals
from asyncrl.models.tensors import to_tensor
from asyncrl.replay.columns import columns_of, pack, unpack
from asyncrl.replay.goals import GoalReplay
from asyncrl.replay.stores import find_layout
from asyncrl.storage.locking import _migrate_format_1
from tests import goal_envs
from tests.driving import collect, local
from tests.goal_envs import LENGTH, Awaited, Batched, Bits, Doubled, Trail
from tests.harness import QUICK, env

GAMMA = 0.9
SMALL = (*QUICK, "algo.name=dqn", "algo.minibatch_size=16", "workers.count=1", "model.hidden=[8]")


def spaces_of(made):
    return describe_env(made, None, {})


def algorithm_for(made, **algo):
    kind, config = load_algorithm(Config(env={"id": "x", "count": 4}, algo={"name": "dqn", **algo}))
    config = config.filled(kind.defaults(config, described := spaces_of(made)))
    return kind(config, described, kind.build_model(config, described), lambda: None)


def replay_of(rollout, capacity=10_000, rows=5):
    """It gets the columns in parts, as saved and read back. Those cut across episodes."""
    replay = GoalReplay(Goals(spaces_of(Trail())), capacity, GAMMA, 3)
    layouts = [find_layout(leaf, rollout.terminated) for leaf in rollout.obs]
    for row in range(0, len(rollout.rewards), rows):
        replay.restore(*unpack(pack([column.part(row, row + rows) for column in columns_of(rollout)], layouts)))
    return replay


def relabelled_steps(replay):
    """Checks every transition that is drawn. Returns the relabelled ones as (episode, step, the goal's step)."""
    drawn = replay.read(replay.sample(20_000, np.random.default_rng(0))[0])
    (achieved, desired, observed), (next_achieved, next_desired, _) = drawn.obs, drawn.next_obs
    assert (achieved == observed).all() and (desired == next_desired).all()
    real = desired[:, 0] == -1
    assert np.isclose(drawn.discounts[real], GAMMA**3).any()

    (episode, step), goal = achieved[~real].T, desired[~real]
    assert (goal[:, 0] == episode).all() and (goal[:, 1] > step).all()
    toll = (step + 1) / 64 + drawn.actions[~real, 0] / 2
    np.testing.assert_allclose(drawn.returns[~real], goal[:, 1] - (step + 1) + toll)
    goes_on = goal[:, 1] > step + 1
    np.testing.assert_allclose(drawn.discounts[~real], GAMMA * goes_on)
    assert (next_achieved[~real][goes_on] == achieved[~real][goes_on] + [0, 1]).all()
    return np.stack([episode, step, goal[:, 1]], 1)


@pytest.mark.parametrize(
    ("source", "settings"),
    [
        (Trail, {}),
        (Batched, {}),
        (Awaited, {}),
        (Trail, {"wrappers": [gymnasium.Wrapper]}),
        *((goal_envs.vector, {"vector": True, "kwargs": {"mode": mode}}) for mode in AutoresetMode),
    ],
    ids=["plain", "batched", "coroutine", "wrapped", *(mode.value for mode in AutoresetMode)],
)
def test_a_relabelled_step_has_a_later_goal_of_its_episode_and_the_envs_own_reward(source, settings):
    found = relabelled_steps(replay_of(collect(local(source, **settings), 3, 20 * LENGTH, relabel=True)))
    assert len(found) / 20_000 == pytest.approx(RELABELS / (RELABELS + 1), abs=0.02)
    every_pair = {(step, goal) for goal in range(1, LENGTH + 1) for step in range(goal)}
    for terminates in (0, 1):
        assert {(step, goal) for episode, step, goal in found.tolist() if episode % 2 == terminates} == every_pair


@pytest.mark.parametrize("source", [Trail, Awaited, goal_envs.vector], ids=["plain", "coroutine", "vector"])
def test_no_goal_crosses_a_fault_or_outlives_its_step_in_a_small_ring(source):
    envs, faults = local(source, kwargs={"faults": 0.03}, vector=source is goal_envs.vector), []
    rollout = collect(envs, 2, 300, faults.append, relabel=True)
    assert len(faults) > 5 and all("simulator has gone" in notice.fault.detail for notice in faults)
    assert len(relabelled_steps(replay_of(rollout, capacity=100))) > 10_000


def test_a_replay_that_begins_in_mid_episode_or_without_relabels_uses_what_it_has():
    rollout = collect(local(Trail), 1, 3 * LENGTH, relabel=True)
    (column,), replay = columns_of(rollout), GoalReplay(Goals(spaces_of(Trail())), 1000, GAMMA, 3)
    layouts = [find_layout(leaf, rollout.terminated) for leaf in rollout.obs]
    replay.restore([column.part(3, 9)], layouts)
    replay.restore([replace(column, hindsight=column.hindsight[:, :0]).part(9, 2 * LENGTH)], layouts)
    replay.restore([column.part(2 * LENGTH, 2 * LENGTH + 2)], layouts)
    replay.end_streams()
    replay.restore([column.part(2 * LENGTH + 4, 3 * LENGTH)], layouts)
    found, episodes = relabelled_steps(replay), rollout.obs[0][::LENGTH, 0, 0]
    steps = [set(found[found[:, 0] == episode, 1].tolist()) for episode in episodes[:3]]
    assert steps[0] <= {3, 4, 5, 6} and steps[1] == {0, 1} and {0, 1} < steps[2] <= {0, 1, 4, 5, 6}


class Nested(gymnasium.Env):
    """Its goals have parts, its `compute_terminated` is only a base class's, and its last observation is invalid."""

    goal = spaces.Dict({"room": spaces.Discrete(9), "lamp": spaces.MultiBinary(2)})
    observation_space = spaces.Dict({"achieved_goal": goal, "desired_goal": goal})
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.room = 0
        return self.step(0)[0], {}

    def step(self, action):
        self.room += 1
        obs = {"achieved_goal": {"room": self.room, "lamp": [0, 1]}, "desired_goal": {"room": 8, "lamp": [1, 1]}}
        return None if self.room == 4 else obs, 8.0 - self.room, self.room == 4, False, {}

    def compute_reward(self, achieved, desired, info):
        return desired["room"] - achieved["room"]

    def compute_terminated(self, achieved, desired, info):
        raise NotImplementedError


def test_goals_may_have_parts_and_an_invalid_last_observation_is_no_goal():
    replay = GoalReplay(Goals(spaces_of(Nested())), 1000, GAMMA, 1)
    places = replay.add(collect(local(Nested), 1, 6, relabel=True))
    drawn = replay.read(places[6:])
    _, room, lamp, goal = drawn.obs
    assert set(zip(room.tolist(), goal.tolist(), drawn.returns.tolist(), strict=True)) == {
        (1, 2, 0),
        (1, 3, 1),
        (2, 3, 0),
    }
    assert (lamp == [0, 1]).all() and np.allclose(drawn.discounts, GAMMA)


def test_rewards_that_are_not_those_of_compute_reward_get_one_warning():
    collect(local(Trail, wrappers=[Doubled]), 2, 20, (notices := []).append, relabel=True)
    (notice,) = notices
    assert "are not those of its compute_reward" in notice.fault.message and "goal_envs.py" in notice.fault.where


@pytest.mark.parametrize("source", [Trail, Awaited, goal_envs.vector], ids=["plain", "coroutine", "vector"])
def test_a_nan_from_compute_reward_is_a_fault_of_that_env_and_is_not_stored(source):
    envs, faults = local(source, kwargs={"misdeed": "nan", "at": 7}, vector=source is goal_envs.vector), []
    relabelled_steps(replay_of(collect(envs, 2, 10 * LENGTH, faults.append, relabel=True)))
    assert faults
    for fault in (notice.fault for notice in faults):
        assert "compute_reward is NaN" in fault.message and "goal_envs.py" in fault.where and fault.episodes_cut


def test_auto_relabels_where_it_can_and_true_says_why_it_cannot():
    def changed(**parts):
        made = Trail()
        made.observation_space = spaces.Dict({**Trail.observation_space.spaces, **parts})
        return made

    (silent := Trail()).compute_reward = None
    assert algorithm_for(Trail()).goals and not algorithm_for(Trail(), relabel_goals=False).goals
    for made, reason in (
        (gymnasium.wrappers.FlattenObservation(Trail()), "is no Dict with the keys achieved_goal and desired_goal"),
        (silent, "has no compute_reward"),
        (changed(desired_goal=spaces.Box(0, 1, (3,))), r"achieved goal \(Box\(2,\) float32\) cannot take the place"),
        (changed(achieved_goal=spaces.Discrete(5), desired_goal=spaces.Discrete(3)), "cannot take the place"),
    ):
        assert not algorithm_for(made).goals
        with pytest.raises(ConfigError, match=reason):
            algorithm_for(made, relabel_goals=True)
    _migrate_format_1(released := {"algo": {"name": "dqn"}})
    assert released["algo"]["relabel_goals"] is False


def test_statistics_cover_relabelled_steps_when_no_real_step_pays_and_the_goal_is_fixed():
    rollout = collect(local(Bits, kwargs={"bits": 30}), 4, 60, relabel=True)
    algorithm = algorithm_for(Bits(30), learning_starts=0, replay_ratio=0.01)
    assert not rollout.rewards.any() and algorithm.learn_from(rollout.map(to_tensor), 0)["q_loss"] < 1000
    drawn = algorithm.read(algorithm.replay.sample(500, np.random.default_rng(0))[0])
    assert 0.1 < drawn.returns.max() < 20 and algorithm.scale_rewards.guard.clock == 240
    assert torch.cat(algorithm.model.encoder.prepare(drawn.obs), 1).abs().max() < 5


@pytest.mark.slow
@pytest.mark.parametrize(("misdeed", "words"), [("raise", "KeyError: 'speed'"), ("crash", "SIGSEGV")])
def test_a_compute_reward_that_never_works_ends_the_run_with_its_line(cli, misdeed, words):
    error = cli.run(env("Trail", "goal_envs"), *SMALL, f"env.kwargs.misdeed={misdeed}", code=1).summary["error"]
    assert words in error["message"] and "compute_reward()" in error["message"] and "goal_envs.py" in error["where"]
    assert "algo.relabel_goals=false" in error["advice"]


@pytest.mark.slow
def test_a_compute_reward_that_hangs_costs_an_episode_and_can_be_reproduced(cli):
    words = ("env.kwargs={misdeed: hang, at: 7}", "workers.step_timeout_s=2", "workers.inference=central")
    run = cli.start(env("Trail", "goal_envs"), *SMALL, *words)
    fault = run.event("fault")
    assert (fault["kind"], fault["phase"]) == ("hang", "goal") and "goal_envs.py" in fault["where"]
    (cured := cli.folder / "cured").touch()
    run.training()
    run.stop()
    cured.unlink()
    assert "in env.compute_reward()" in cli("reproduce", "run", "1", code=1).stdout


@pytest.mark.slow
def test_relabelling_learns_a_sparse_task_that_plain_dqn_does_not_also_across_a_resume(tmp_path):
    def success(folder, steps, **algo):
        settings = {"algo": {"name": "dqn", "lr_schedule": "constant", **algo}, "seed": 1, "total_steps": steps}
        asyncrl.train(env("Bits", "goal_envs"), dir=folder, resume=True, deterministic=True, **settings)
        return asyncrl.evaluate(folder, episodes=50)["info"]["is_success"]

    assert success("plain", 20_000, relabel_goals=False) < 0.2
    success("relabelled", 10_000)
    assert success("relabelled", 20_000) > 0.8
    events = [json.loads(line) for line in (tmp_path / "relabelled/events.jsonl").read_text().splitlines()]
    assert not [event for event in events if event["event"] in ("warning", "fault")]
