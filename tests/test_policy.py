"""A loaded policy: batches, values, probabilities, and the keys that only its critic sees."""

import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

import asyncrl
from asyncrl.envs.observations import Observations
from asyncrl.envs.visible import Visible
from asyncrl.learner.loading import restore
from asyncrl.models.tensors import to_tensor
from asyncrl.rollout.data import Shapes, allocate, gather
from tests.harness import need
from tests.untrained import algorithm_for, saved

BOX, THREE = spaces.Box(-1, 1, (2,)), spaces.Discrete(3, start=1)
PICTURE = spaces.Box(0, 255, (36, 36, 1), np.uint8)
MIXED = spaces.Dict(push=spaces.Box(0, 4, (2,)), pick=THREE, flags=spaces.MultiDiscrete([2, 4]))
PARTLY_HIDDEN = spaces.Dict(a=BOX, map=PICTURE, z=spaces.Dict(seen=THREE, wind=BOX))
HIDDEN = ["map", "z.wind"]


class OwnEncoder(torch.nn.Linear):
    def __init__(self, space):
        assert list(space) == ["a", "z"] and list(space["z"]) == ["seen"]
        super().__init__(2, 5)

    def forward(self, obs):
        return super().forward(obs["a"]) * obs["z"]["seen"][:, None]


@pytest.fixture
def policy_for(tmp_path):
    def make(*args, **settings):
        path = saved(algorithm_for(*args, **settings), tmp_path / "policy.ckpt").path
        return asyncrl.load_policy(path, trust_code=True)

    return make


def samples(space, count):
    space.seed(0)
    return [space.sample() for _ in range(count)]


def close(found, expected, space):
    assert space.contains(found)
    assert spaces.flatten(space, found) == pytest.approx(spaces.flatten(space, expected), abs=1e-4)


@pytest.mark.parametrize(
    ("observation", "action", "algo"),
    [
        (BOX, THREE, "dqn"),
        (THREE, BOX, "sac"),
        (PARTLY_HIDDEN, MIXED, "ppo"),
        (spaces.Tuple([BOX, THREE]), spaces.MultiBinary(2), "a2c"),
    ],
)
def test_a_batch_in_either_form_gets_the_actions_of_its_rows(policy_for, observation, action, algo):
    policy, listed = policy_for(observation, action, algo), samples(observation, 5)
    stacked = concatenate(observation, listed, create_empty_array(observation, 5))
    for _ in range(3):  # the third call replays a tape
        from_list, from_stack = policy.act_batch(listed), policy.act_batch(stacked)
        policy.act_batch(listed[::-1])  # which must not change the results above
        assert batch_space(action, 5).contains(from_stack)
        for obs, first, second in zip(listed, from_list, iterate(batch_space(action, 5), from_stack), strict=True):
            close(first, policy.act(obs), action)
            close(second, policy.act(obs), action)
    assert len(policy.act_batch([])) == 0


def test_a_batch_obeys_its_masks_and_names_a_bad_row(policy_for):
    policy, listed = policy_for(BOX, THREE, mask="info"), samples(BOX, 3)
    assert policy.act_batch(listed, np.eye(3), sample=True).tolist() == [1, 2, 3]
    with pytest.raises(ValueError, match="pass masks="):
        policy.act_batch(np.array(listed))
    with pytest.raises(ValueError, match="3 observations and 2 masks"):
        policy.act_batch(listed, np.eye(3)[:2])
    with pytest.raises(ValueError, match=r"row 1 of the batch, observation\[0\] is NaN"):
        policy.act_batch(np.array([[0, 0], [np.nan, 0]]), np.ones((2, 3)))
    with pytest.raises(ValueError, match="expected"):
        policy.act_batch(listed[0], np.ones((2, 3)))
    policy = policy_for(spaces.Dict(action_mask=spaces.MultiBinary(3)), THREE, mask="observation")
    assert policy.act_batch({"action_mask": np.eye(3)}).tolist() == [1, 2, 3]
    assert policy.act_batch([{"action_mask": [0, 1, 0]}]).tolist() == [2]


def test_a_batch_from_pandas_is_read_row_by_row(policy_for):
    need("pandas")
    import pandas as pd

    masks = pd.DataFrame(np.eye(3)[[1, 2, 0]], index=[2, 1, 0])
    assert policy_for(BOX, THREE, mask="info").act_batch(pd.DataFrame(samples(BOX, 3)), masks).tolist() == [2, 3, 1]


def test_each_row_of_a_batch_has_a_memory_of_its_own(policy_for):
    policy = policy_for(BOX, BOX, memory="lstm", feed_previous=True)
    singles = [copy.deepcopy(policy) for _ in range(2)]
    for t, pair in enumerate(np.reshape(samples(BOX, 12), (6, 2, 2))):
        starts, rewards = [False, t == 3], [t, 0 if t in (0, 3) else -t]
        if t == 3:
            singles[1].reset()
        singles[0].value(pair[0])  # asking moves no memory
        expected = [single.act(obs, reward=r) for single, obs, r in zip(singles, pair, rewards, strict=True)]
        assert policy.act_batch(pair, rewards=rewards, starts=starts) == pytest.approx(np.array(expected), abs=1e-5)
    with pytest.raises(ValueError, match="follows 2 episodes"):
        policy.act_batch(pair[:1])


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_probabilities_are_those_of_sampled_actions(policy_for, algo):
    policy, mask = policy_for(BOX, spaces.MultiDiscrete([3, 2]), algo, mask="info"), [1, 0, 1, 1, 1]
    policy._as_env[:] = 0  # the env that explores most
    policy.reset(seed=0)
    drawn = policy.act_batch(np.full((4000, 2), 0.3), [mask] * 4000, sample=True)
    expected = policy.probabilities([0.3, 0.3], mask)
    assert expected[0][1] == 0
    for column, shares in zip(drawn.T, expected, strict=True):
        assert np.bincount(column, minlength=len(shares)) / 4000 == pytest.approx(shares, abs=0.03)


def test_probabilities_follow_the_action_space(policy_for):
    found = policy_for(BOX, MIXED).probabilities([0, 0])
    assert found["push"] is None and found["pick"].shape == (3,) and list(map(len, found["flags"])) == [2, 4]
    with pytest.raises(ValueError, match="continuous"):
        policy_for(BOX, BOX).probabilities([0, 0])


@pytest.mark.parametrize(("algo", "action"), [("ppo", THREE), ("dqn", THREE), ("sac", BOX)])
def test_a_value_is_in_the_rewards_of_the_env(tmp_path, algo, action):
    algorithm = algorithm_for(BOX, action, algo)
    unscaled = asyncrl.load_policy(saved(algorithm, tmp_path / "a.ckpt").path).value([0.5, 0])
    algorithm.scale_rewards.moments.spread.fill_(40)
    assert asyncrl.load_policy(saved(algorithm, tmp_path / "b.ckpt").path).value([0.5, 0]) == pytest.approx(
        40 * unscaled
    )
    assert unscaled != 0


def test_a_policy_whose_critics_are_not_ours_acts_and_gives_no_value(tmp_path):
    algorithm = algorithm_for(BOX, BOX, "sac")
    algorithm.critics = torch.nn.Linear(4, 1)
    policy = asyncrl.load_policy(saved(algorithm, tmp_path / "a.ckpt").path)
    assert BOX.contains(policy.act([0, 0]))
    with pytest.raises(asyncrl.CheckpointError, match="no fitting critics"):
        policy.value([0, 0])


def visible(obs):
    return {"a": obs["a"], "z": {"seen": obs["z"]["seen"]}}


@pytest.mark.parametrize(
    ("algo", "model"),
    [("ppo", {}), ("impala", {"memory": "gru", "feed_previous": True}), ("a2c", {"encoder": OwnEncoder}), ("sac", {})],
)
def test_hidden_keys_reach_the_critic_and_never_the_actor(tmp_path, algo, model):
    algorithm = algorithm_for(PARTLY_HIDDEN, BOX, algo, critic_only=HIDDEN, **model)
    networks, described = algorithm.model, algorithm.spaces
    policy = asyncrl.load_policy(saved(algorithm, tmp_path / "a.ckpt").path, trust_code=True)
    first, second = samples(PARTLY_HIDDEN, 2)
    assert policy.value(first) != policy.value({**first, "map": second["map"]})
    with pytest.raises(ValueError, match="'map'"):
        policy.value(visible(first))
    assert policy.act(visible(first)) == pytest.approx(policy.act_batch([first])[0], abs=1e-5)

    # The learner sees every key, and must find the same policy as the worker that acted without some.
    sizes = Shapes(described.obs_specs, networks.action_size, networks.behaviour_size, networks.state_size, {})
    slot, state = allocate(sizes, 4, 1), torch.zeros(1, networks.state_size)
    for t, obs in enumerate(samples(PARTLY_HIDDEN, 5)):
        Observations(described).write(obs, rows := [leaf[t] for leaf in slot.obs], 0)
        if t < 4:
            seen = [to_tensor(row) for row in Visible(described, HIDDEN).pick(rows)]
            with torch.no_grad():
                slot.actions[t], slot.behaviour[t], state = networks.act(seen, state, None, torch.zeros(1))
    slot.truncated[3] = True
    for final, leaf in zip(slot.final_obs, slot.obs, strict=True):
        final[3] = leaf[4]
    batch = gather(slot, [0]).map(to_tensor)
    if algo == "sac":
        found = networks.forward(networks.encoder.prepare([x[:4, 0] for x in batch.obs]), torch.zeros(4, 2))[0]
        assert found.detach().numpy() == pytest.approx(slot.actions[:, 0], abs=1e-5)
    else:
        assert networks.review(batch)[1].pack().detach().numpy() == pytest.approx(slot.behaviour[:, 0], abs=1e-5)
    algorithm.trial(batch)


@pytest.mark.slow
@pytest.mark.parametrize(("algo", "model"), [("ppo", {"memory": "lstm", "encoder": OwnEncoder}), ("sac", {})])
def test_an_export_does_not_ask_for_hidden_keys(tmp_path, algo, model):
    need("onnxruntime")
    import onnxruntime

    path = saved(algorithm_for(PARTLY_HIDDEN, BOX, algo, critic_only=HIDDEN, **model), tmp_path / "a.ckpt").path
    names = asyncrl.export(path, "policy.onnx", trust_code=True)
    [obs] = samples(PARTLY_HIDDEN, 1)
    feed = {"observation.a": obs["a"][None], "observation.z.seen": obs["z"]["seen"][None]}
    if model:
        feed |= {"state": np.zeros((1, 129), "float32"), "reward": np.zeros(1, "float32")}
    assert names["inputs"] == list(feed)
    [[action]] = onnxruntime.InferenceSession("policy.onnx").run(["action"], feed)
    assert action == pytest.approx(asyncrl.load_policy(path, trust_code=True).act(obs), abs=1e-4)


@pytest.mark.parametrize(
    ("observation", "algo", "keys", "expected"),
    [
        (BOX, "ppo", ["a"], "this env's is a Box"),
        (PARTLY_HIDDEN, "ppo", ["z.wnd"], "no key 'z.wnd'. Did you mean z.wind"),
        (PARTLY_HIDDEN, "ppo", ["a", "map", "z"], "leaves the actor nothing"),
        (PARTLY_HIDDEN, "dqn", ["a"], "dqn"),
        (spaces.Dict(a=BOX, action_mask=spaces.MultiBinary(3)), "ppo", ["action_mask"], "acting needs"),
    ],
)
def test_critic_only_is_refused_where_it_has_no_meaning(observation, algo, keys, expected):
    with pytest.raises(asyncrl.ConfigError, match=f"model.critic_only.*{expected}"):
        algorithm_for(observation, THREE, algo, mask="observation", critic_only=keys)


def test_a_resume_cannot_hide_another_key_of_the_same_shape(tmp_path):
    twins = spaces.Dict(a=BOX, b=BOX)
    checkpoint = saved(algorithm_for(twins, THREE, critic_only=["a"]), tmp_path / "a.ckpt")
    with pytest.raises(asyncrl.ConfigError, match=r"critic_only would be \['b'\]"):
        restore(algorithm_for(twins, THREE, critic_only=["b"]), checkpoint)
