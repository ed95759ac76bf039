"""The maths, against slow transcriptions of its definitions."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Categorical, Normal

from asyncrl.algorithms.estimators import generalized_advantages, v_trace
from asyncrl.algorithms.optimizer import ADAM, Optimizer
from asyncrl.algorithms.rewards import RewardScaler
from asyncrl.models.distributions import Distribution
from asyncrl.models.layers import MLP
from asyncrl.models.normalizer import RunningMoments
from asyncrl.rollout.data import Shapes, allocate

seeds = st.integers(0, 2**31)


def slow_advantage(t, rewards, values, next_values, terminated, truncated, gamma, gae_lambda):
    """The sum over l of (gamma * lambda)^l * delta[t + l], to the end of the episode or of the rollout."""
    total = 0.0
    for u in range(t, len(rewards)):
        following = 0.0 if terminated[u] else next_values[u]
        total += (gamma * gae_lambda) ** (u - t) * (rewards[u] + gamma * following - values[u])
        if terminated[u] or truncated[u]:
            break
    return total


@given(seeds, st.integers(1, 40), st.integers(1, 5), st.floats(0, 1), st.floats(0, 1))
def test_gae_matches_its_definition(seed, steps, columns, gamma, gae_lambda):
    random = np.random.default_rng(seed)
    arrays = [*random.normal(size=(3, steps, columns)), *(random.random((2, steps, columns)) < 0.15)]
    expected = [
        [slow_advantage(t, *(array[:, b] for array in arrays), gamma, gae_lambda) for b in range(columns)]
        for t in range(steps)
    ]
    actual = generalized_advantages(*map(torch.from_numpy, arrays), gamma, gae_lambda)
    np.testing.assert_allclose(actual, expected, atol=1e-9)


def slow_v(s, rewards, values, next_values, terminated, truncated, ratios, gamma, rho_bar, c_bar, trace_lambda):
    """Equation 1 of the IMPALA paper: V(x_s) + the sum over t of gamma^(t - s) * (c_s ... c_(t - 1)) * delta_t."""
    total = values[s]
    for t in range(s, len(rewards)):
        delta = min(rho_bar, ratios[t]) * (rewards[t] + gamma * (0 if terminated[t] else next_values[t]) - values[t])
        total += gamma ** (t - s) * np.prod([trace_lambda * min(c_bar, ratio) for ratio in ratios[s:t]]) * delta
        if terminated[t] or truncated[t]:
            break
    return total


@given(seeds, st.integers(1, 25), st.floats(0, 1), st.floats(0.5, 2), st.floats(0.5, 2), st.floats(0, 1))
def test_v_trace_matches_the_paper(seed, steps, gamma, rho_bar, c_bar, trace_lambda):
    random, constants = np.random.default_rng(seed), (gamma, rho_bar, c_bar, trace_lambda)
    rewards, values, next_values = random.normal(size=(3, steps, 3))
    terminated, truncated = random.random((2, steps, 3)) < 0.15
    ended = terminated | truncated
    next_values[:-1] = np.where(ended[:-1], next_values[:-1], values[1:])
    arrays = rewards, values, next_values, terminated, truncated, random.lognormal(size=(steps, 3))
    targets, advantages = v_trace(*map(torch.from_numpy, arrays), *constants)
    for t, b in np.ndindex(steps, 3):
        column = [array[:, b] for array in arrays]
        following = next_values[t, b] if ended[t, b] or t == steps - 1 else slow_v(t + 1, *column, *constants)
        gain = rewards[t, b] + gamma * (0 if terminated[t, b] else following) - values[t, b]
        assert targets[t, b].item() == pytest.approx(slow_v(t, *column, *constants))
        assert advantages[t, b].item() == pytest.approx(min(rho_bar, arrays[5][t, b]) * gain)


def test_distributions_agree_with_torch():
    torch.manual_seed(0)
    ours = [Distribution([torch.randn(5, 2, 3)], torch.randn(5, 4), torch.randn(*shape, 4)) for shape in ((), (5,))]
    theirs = [(Categorical(logits=d.logits[0]), Normal(d.mean, d.log_std.exp())) for d in ours]
    actions = torch.cat([torch.randint(3, (5, 2)), torch.randn(5, 4)], 1)
    for distribution, (choices, numbers) in zip(ours, theirs, strict=True):
        log_prob = choices.log_prob(actions[:, :2]).sum(1) + numbers.log_prob(actions[:, 2:]).sum(1)
        entropy = (choices.entropy().sum(1) + numbers.entropy().sum(1)).mean()
        torch.testing.assert_close(distribution.log_prob_and_entropy(actions), (log_prob, entropy))
    kl = sum(torch.distributions.kl_divergence(p, q).sum(1) for p, q in zip(*theirs, strict=True)).mean()
    torch.testing.assert_close(ours[0].kl_to(ours[1]), kl)


@given(seeds)
def test_running_returns_follow_streams_and_not_columns(seed):
    random, scaler, carried = np.random.default_rng(seed), RewardScaler(0.9), {}
    incarnations = np.zeros(3, int)
    for _ in range(4):
        batch = allocate(Shapes([], 1, 1, 0, {}), 5, 4)
        batch.rewards[:] = random.normal(size=(5, 4))
        batch.terminated[:], batch.truncated[:] = random.random((2, 5, 4)) < 0.1
        expected = np.zeros((5, 4))
        for column in range(4):
            env = batch.envs[column] = random.integers(3)
            incarnations[env] += random.random() < 0.2
            stream = env, incarnations[env]
            batch.incarnations[column] = incarnations[env]
            for t in range(5):
                expected[t, column] = carried[stream] = 0.9 * carried.get(stream, 0) + batch.rewards[t, column]
                if batch.terminated[t, column] or batch.truncated[t, column]:
                    carried[stream] = 0
        np.testing.assert_allclose(scaler.running_returns(batch.map(torch.from_numpy)), expected, atol=1e-5)


def test_rare_rewards_stay_bounded_and_keep_their_proportions():
    batch, scaler = allocate(Shapes([], 1, 1, 0, {}), 100, 100), RewardScaler(0.99)
    batch.rewards[0, :3], batch.terminated[0] = [1, 3, 10], True
    scaler.observe(batch.map(torch.from_numpy))
    assert scaler(torch.tensor([1.0, 3.0, 10.0])).tolist() == pytest.approx([1, 3, 10])


@given(seeds, st.lists(st.integers(1, 50), min_size=1, max_size=6))
def test_running_moments_equal_those_of_all_rows(seed, sizes):
    random, moments = np.random.default_rng(seed), RunningMoments(3)
    batches = [random.normal(100 * i, 1 + i, (size, 3)).astype(np.float32) for i, size in enumerate(sizes)]
    for batch in batches:
        moments.update(torch.from_numpy(batch))
    rows = np.concatenate(batches).astype(np.float64)
    np.testing.assert_allclose(moments.mean, rows.mean(0), atol=1e-3)
    np.testing.assert_allclose(moments.spread**2, rows.var(0), rtol=1e-3, atol=1e-5)


def test_flat_adam_steps_as_torch_does():
    def network():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))

    ours, theirs, beats = network(), network(), []
    flat = Optimizer(ours.parameters(), ADAM, 0.5, lambda: beats.append(1))
    adam = torch.optim.Adam(theirs.parameters(), 0.01, eps=1e-5)
    for step in range(30):
        x, scale = torch.randn(16, 3), 10.0 ** (step % 5 - 3)  # clipped in some steps and not in others
        norm = flat.step(ours(x).square().mean() * scale, 0.01)
        adam.zero_grad()
        (theirs(x).square().mean() * scale).backward()
        assert norm.item() == pytest.approx(torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.5).item(), rel=1e-3)
        adam.step()
    torch.testing.assert_close(list(ours.parameters()), list(theirs.parameters()), atol=1e-5, rtol=1e-4)
    assert len(beats) == 30


@pytest.mark.parametrize("hidden", [[], [16], [64, 32, 16]])
@pytest.mark.parametrize("rows", [4, 1024])
def test_mlp_is_a_tanh_network_at_every_batch_size(hidden, rows):
    torch.manual_seed(0)
    mlp, x = MLP([5, *hidden, 3], "tanh", 1.0), torch.randn(rows, 5)
    for layer in mlp.layers:
        torch.nn.init.normal_(layer.bias)
    plain = torch.nn.Sequential(*(part for layer in mlp.layers for part in (layer, torch.nn.Tanh())))[:-1]
    results = [(y := f(x), torch.autograd.grad(y.square().mean(), list(mlp.parameters()))) for f in (mlp, plain)]
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)
