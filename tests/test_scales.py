"""No unit, offset, stray value or generous bound keeps an algorithm from learning."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import asyncrl
from asyncrl.envs.actions import ActionDecoder
from asyncrl.models.outliers import LARGEST
from asyncrl.models.tensors import to_tensor
from asyncrl.rollout.data import Shapes, allocate, gather
from tests.harness import ROOT, need, read_lines
from tests.scaled_envs import Cue
from tests.test_algorithms import build
from tests.test_spaces import BOX

seeds = st.integers(0, 2**31)
wild_values = st.sampled_from([-1e6, 1e20, LARGEST, -LARGEST])
STEPS, ENVS = 32, 8
ENVS_FILE = ROOT / "tests/scaled_envs.py"


def batch_of(algorithm, obs=0, rewards=0, actions=0):
    model = algorithm.model
    shapes = Shapes(algorithm.spaces.obs_specs, model.action_size, model.behaviour_size, model.state_size, {})
    batch = allocate(shapes, STEPS, ENVS)
    batch.obs[0][:], batch.rewards[:], batch.actions[:], batch.envs[:] = obs, rewards, actions, range(ENVS)
    batch.terminated[7::8] = True
    return gather(batch, range(ENVS)).map(to_tensor)


def seen_by_networks(batches):
    """The last env's inputs in each batch, as the update on that batch would see them."""
    shape, dtype = batches.shape[3:], batches.dtype
    algorithm, seen = build({}, spaces.Box(-(2**30), 2**30, shape, dtype)), []
    for obs in batches:
        batch = batch_of(algorithm, obs)
        algorithm.model.prime(batch)
        seen.append(algorithm.model.encoder.prepare([batch.obs[0][:, -1]])[0])
        algorithm.model.observe(batch)
    return torch.stack(seen)


@given(
    seeds,
    st.sampled_from([(3,), (4, 4, 2)]),
    st.sampled_from(
        [
            ("float32", 1e-6, 0),
            ("float32", 1e-30, 0),
            ("float32", 1e30, 0),
            ("float32", 1, 1000),
            ("float64", 1e-3, 1.7e9),
            ("int32", 1000, 1_700_000_000),
            ("int64", 1000, 1_700_000_000_000_000_000),
        ]
    ),
)
@settings(max_examples=40)
def test_a_unit_and_an_offset_do_not_change_what_the_networks_see(seed, shape, form):
    dtype, unit, offset = form
    plain = np.random.default_rng(seed).normal(size=(4, STEPS + 1, ENVS, *shape))
    plain[..., 0] = 0.5
    changed = (plain * unit).astype(dtype) + np.array(offset, dtype)
    expected = seen_by_networks(plain.astype("float32"))
    torch.testing.assert_close(seen_by_networks(changed), expected, atol=0.01, rtol=0)
    # One env's few draws have a spread of their own, which standardising by the whole batch keeps.
    spread = plain[0, :, -1, ..., 1:].std() / plain[0, ..., 1:].std()
    assert 0.9 < expected[0, ..., 1:].std() / spread < 1.1 and not expected[..., 0].any()


@given(seeds, st.sampled_from([(3,), (4, 4, 2)]), st.integers(0, 3), wild_values | st.just(100.0))
@settings(max_examples=40)
def test_an_outlier_does_not_change_what_the_networks_see_of_other_steps(seed, shape, when, value):
    random = np.random.default_rng(seed)
    clean = random.normal(size=(5, STEPS + 1, ENVS, *shape)).astype("float32")
    spoiled = clean.copy()
    spoiled[when, random.integers(STEPS), 0] = value
    torch.testing.assert_close(seen_by_networks(spoiled), seen_by_networks(clean), atol=0.05, rtol=0.08)


def test_an_outlier_in_a_constant_does_not_hide_its_later_changes():
    batches = np.random.default_rng(0).normal(size=(12, STEPS + 1, ENVS, 1)).astype("float32")
    batches[:3], batches[1, 4, 0] = 0, 1e6
    assert 0.8 < seen_by_networks(batches)[-1].std() < 1.5


@pytest.mark.parametrize("factor", [50, 1e6])
def test_a_lasting_change_of_an_observations_scale_is_learned(factor):
    batches = np.random.default_rng(0).normal(size=(30, STEPS + 1, ENVS, 3)).astype("float32")
    batches[20:] *= factor
    assert 0.8 < seen_by_networks(batches)[-1].std() < 3


def learned_rewards(batches, **algo):
    """The rewards of each batch as `update` gets them, the last scale, and the warnings."""
    algorithm, got, warnings = build(algo), [], []
    algorithm.update = lambda batch, _: got.append(batch.rewards) or algorithm.scale_rewards.observe(batch)
    for i, rewards in enumerate(batches):
        algorithm.learn_from(batch_of(algorithm, rewards=rewards), i * STEPS * ENVS)
        warnings += algorithm.take_warnings()
    return torch.stack(got).numpy(), float(algorithm.scale_rewards(torch.ones(()))), warnings


@pytest.mark.parametrize("value", [-1e3, -1e6, LARGEST])
def test_isolated_rewards_are_clipped_and_reported_once_however_many_there_are(value):
    clean = np.ones((500, STEPS, ENVS), "float32")
    spoiled = clean.copy()
    spoiled[::50, 5, 3] = value
    spoiled[125, 9] = value  # in every env at once
    rewards, scale, (warning,) = learned_rewards(spoiled)
    assert (rewards == spoiled.clip(-100, 100)).all()
    assert scale == pytest.approx(learned_rewards(clean)[1], rel=0.05)
    assert warning.env == 3 and f"reward is {value:.6g} near step 43 " in warning.message


def test_first_rewards_and_sizes_that_recur_are_learned_in_full():
    sparse, jackpots, changed = np.zeros((3, 30, STEPS, ENVS), "float32")
    sparse[20, 1, 1], sparse[25, 1, 1] = 1e6, -2e6
    rewards, _, warnings = learned_rewards(sparse)
    assert (rewards == sparse).all() and not warnings

    jackpots[:], jackpots[1::2, 4, 2] = -0.01, 10
    rewards, _, warnings = learned_rewards(np.concatenate([jackpots, jackpots]))
    assert (rewards[30:] == jackpots).all() and not warnings

    finales = np.ones((500, STEPS, ENVS), "float32")
    finales[100::150, 3] = 1000
    assert learned_rewards(finales)[0][100::150, 3, 0].tolist() == [100, 1000, 1000]

    changed[:20], changed[20:] = 1, 1e6
    rewards, scale, _ = learned_rewards(changed)
    assert (rewards[21:] == 1e6).all() and 0.1 < scale * 1e6 < 10


@pytest.mark.parametrize(
    ("high", "jitter", "value", "warned"),
    [(1, 1e-6, 0.01, False), (np.inf, 1e-16, 0.01, False), (1, 1e-6, -1, True), (1e9, 1e-6, 9999, True)],
)
def test_a_reading_that_has_stood_still_is_no_outlier_when_it_first_moves(high, jitter, value, warned):
    algorithm = build({}, spaces.Box(0, high, (2,), np.float64))
    batches = 1 - jitter * np.random.default_rng(0).random((2, STEPS + 1, ENVS, 2))
    batches[1, 3, 4, 1] = value
    for obs in batches:
        algorithm.model.observe(batch_of(algorithm, obs))
    algorithm.update = lambda *_: None
    algorithm.learn_from(batch_of(algorithm, batches[0]), 0)
    assert bool(algorithm.take_warnings()) == warned


def test_a_first_reward_that_proves_a_stray_one_is_forgotten():
    clean = np.zeros((10, STEPS, ENVS), "float32")
    clean[2:, 7] = 1
    spoiled = clean.copy()
    spoiled[0, 30, 2] = -LARGEST
    _, scale, (warning,) = learned_rewards(spoiled)
    assert scale == pytest.approx(learned_rewards(clean)[1], rel=0.2) and warning.env == 2


def linear_encoder(space):
    return torch.nn.Linear(space.shape[0], 8)


@pytest.mark.parametrize("when", [0, 2])
@pytest.mark.parametrize(
    ("algo", "model"),
    [
        ({"name": "ppo"}, {"memory": "gru", "feed_previous": True}),
        ({"name": "impala"}, {"normalize_observations": False, "activation": "relu"}),
        ({"name": "a2c", "normalize_rewards": False}, {}),
        ({"name": "dqn", "learning_starts": 0}, {"encoder": linear_encoder}),
        ({"name": "sac", "learning_starts": 0, "replay_ratio": 0.05}, {}),
    ],
    ids=lambda value: value.get("name", ""),
)
def test_the_largest_float_spoils_no_update(algo, model, when):
    torch.manual_seed(0)
    random = np.random.default_rng(0)
    algorithm, warnings = build(algo, BOX, BOX if algo["name"] == "sac" else None, ENVS, model=model), []
    for i in range(4):
        batch = batch_of(algorithm, random.normal(size=(STEPS + 1, ENVS, 2)), random.normal(size=(STEPS, ENVS)))
        if i == when:
            batch.obs[0][3, 5, 1], batch.rewards[2, 6] = LARGEST, -LARGEST
        metrics = algorithm.learn_from(batch, i * STEPS * ENVS)
        warnings += algorithm.take_warnings()
        assert abs(metrics["value_mean"]) < 20 and all(np.isfinite(float(x)) for x in metrics.values())
    assert all(tensor.isfinite().all() for tensor in algorithm.state_dict().values())
    assert [(warning.env, warning.detail[:6]) for warning in warnings] == [(6, "reward"), (5, "observ")]


@pytest.mark.parametrize(
    "algo", [{"name": "ppo"}, {"name": "dqn"}, {"name": "dqn", "effort": "medium", "replay_ratio": 0.05}], ids=str
)
@pytest.mark.slow_after_first
def test_a_run_learns_timestamps_despite_an_outlier_and_so_does_its_export(tmp_path, algo):
    need("onnxruntime")
    import onnxruntime

    from asyncrl.policy.export import export

    form = {"unit": 100, "offset": 1_700_000_000_000, "dtype": "int64"}
    settings = {"env": {"kwargs": {**form, "wild": -1e6}}, "algo": algo, "workers": {"count": 1}}
    asyncrl.train(f"{ENVS_FILE}:Cue", dir="run", total_steps=6144, seed=0, deterministic=True, **settings)
    told = [event["message"] for event in read_lines(tmp_path / "run/events.jsonl") if event["event"] == "warning"]
    assert len(told) == 2 and "(env 1) gave an outlier: reward is -1e+06 near step" in told[0]
    assert "observation[0] is -1e+06" in told[1]

    env, policy = Cue(**form), asyncrl.load_policy("run")
    obs, answers = zip(*((env.reset(seed=seed)[0], env.answer) for seed in range(50)), strict=True)
    export(policy, tmp_path / "p.onnx")
    (exported,) = onnxruntime.InferenceSession("p.onnx").run(None, {"observation": np.stack(obs)})
    assert [policy.act(row) for row in obs] == exported.tolist() == list(answers)


def explore(algorithm, reward_of, random):
    """One batch of the policy's own actions, given to the algorithm. Returns the env's actions and the metrics."""
    cues = random.choice([-1.0, 1.0], (STEPS + 1, ENVS, 1))
    obs, rows = torch.tensor(cues[:-1], dtype=torch.float32).flatten(0, 1), STEPS * ENVS
    with torch.no_grad():
        noise = algorithm.model.noise(rows, torch.default_generator)
        raw, behaviour, _ = algorithm.model.act([obs], torch.zeros(rows, 0), noise, torch.zeros(rows).long())
    actions = np.stack(ActionDecoder(algorithm.spaces)(raw.numpy()))
    batch = batch_of(algorithm, cues, reward_of(actions, obs.numpy()).reshape(STEPS, ENVS), raw.view(STEPS, ENVS, -1))
    batch.behaviour, batch.terminated[:] = behaviour.unflatten(0, (STEPS, ENVS)), True
    return actions, algorithm.learn_from(batch, 0)


@pytest.mark.parametrize("name", ["ppo", "a2c", "sac"])
@pytest.mark.parametrize(
    ("low", "high", "size", "wanted", "typical"),
    [
        (-1000, 1000, 1, 1, (0.3, 3)),
        (-1e6, 1e6, 4, 30, (10, 100)),
        (0, 1000, 1, 2, (0.3, 6)),
        (-1000, 1000, 1, 700, (400, 1000)),
        (-1000, 1000, 4, 700, (400, 1000)),
    ],
)
def test_exploration_settles_on_the_size_that_the_task_needs(name, low, high, size, wanted, typical):
    torch.manual_seed(0)
    algorithm = build({"name": name}, spaces.Box(-1, 1, (1,)), spaces.Box(low, high, (size,)))
    random, metrics = np.random.default_rng(0), {"action_radius": None}

    def reward_of(actions, cues):
        return -np.square(actions - wanted * (cues if low else 1 + cues / 2)).sum(1)

    while "action_radius" in (metrics or {}):
        actions, metrics = explore(algorithm, reward_of, random)
    assert typical[0] < np.median(np.abs(actions)) < typical[1]


def test_tiny_noise_gives_small_and_finite_updates():
    torch.manual_seed(0)
    wide, random = spaces.Box(-1000, 1000, (1,)), np.random.default_rng(0)
    algorithm = build({}, spaces.Box(-1, 1, (1,)), wide, model={"initial_log_std": -6.9})
    for i in range(5):
        actions, metrics = explore(algorithm, lambda actions, cues: -np.abs(actions - cues), random)
        assert metrics["kl"] < 0.3
        assert i or actions.std() == pytest.approx(1, rel=0.15)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "steps"),
    [
        ({"name": "ppo"}, 30_000),
        ({"name": "sac", "effort": "low"}, 3000),
        ({"name": "sac", "minibatch_size": 32, "replay_ratio": 0.5}, 3000),
    ],
)
@pytest.mark.parametrize("need", [1, 900])
def test_a_wide_box_is_learned_whatever_part_of_it_is_needed(algo, steps, need):
    settings = {"env": {"kwargs": {"need": need}}, "algo": algo, "workers": {"count": 1}}
    asyncrl.train(f"{ENVS_FILE}:Push", dir="run", total_steps=steps, seed=0, deterministic=True, **settings)
    policy = asyncrl.load_policy("run")
    assert [policy.act([cue])[0] / need for cue in (-1, 1)] == pytest.approx([-1, 1], abs=0.25)
