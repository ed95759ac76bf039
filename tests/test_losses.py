"""Each algorithm's loss and targets, against slow transcriptions of its paper."""

import copy
import math

import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.distributions import Categorical, Normal, TanhTransform, TransformedDistribution

from asyncrl.models.actor_critic import Inputs
from asyncrl.models.precision import set_precision
from asyncrl.replay.buffer import Transitions
from tests.test_algorithms import build
from tests.test_scales import ENVS, STEPS, batch_of
from tests.test_spaces import BOX

ROWS = 40
LR = torch.tensor(1e-3)


def shaken(algo, action_space, **model):
    """An algorithm whose networks all differ, and are far from their first weights."""
    torch.manual_seed(0)
    algorithm = build(algo, BOX, action_space, model={"hidden": [8], **model})
    for parameter in algorithm.parameters():
        parameter.data.add_(0.4 * torch.randn_like(parameter))
    return algorithm


def through(mlp, x, activation):
    first, last = mlp.layers
    return last(activation(first(x)))


def transitions(actions):
    discounts = 0.9 ** torch.randint(1, 4, (ROWS,)) * (torch.rand(ROWS) < 0.8)
    return Transitions([torch.randn(ROWS, 2)], actions, 2 * torch.randn(ROWS), discounts, [torch.randn(ROWS, 2)])


def assert_took_gradient(optimizer, loss, parameters):
    """After Adam's first step, its mean is a tenth of the gradient."""
    gradients = torch.autograd.grad(loss, list(parameters), retain_graph=True)
    torch.testing.assert_close(optimizer.mean * 10, torch.cat([x.flatten() for x in gradients]), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("continuous", [False, True])
def test_ppo_descends_the_clipped_objective(continuous):
    """Equations 7 and 9 of Schulman et al. (2017)."""
    algo = {"clip_range": 0.15, "value_weight": 0.7, "entropy_weight": 0.05, "max_grad_norm": 1e9}
    algorithm = shaken(algo, BOX if continuous else spaces.Discrete(3))
    model, obs = copy.deepcopy(algorithm.model), torch.randn(ROWS, 2)
    actions = torch.randn(ROWS, 2) if continuous else torch.randint(3, (ROWS, 1)).float()
    advantages, returns = torch.randn(2, ROWS)
    old_log_probs, loss, cases = [], 0, set()
    for x, action, advantage, target in zip(obs, actions, advantages, returns, strict=True):
        output = through(model.actor, x, torch.tanh)
        policy = Normal(output, model.head.log_std.exp()) if continuous else Categorical(logits=output)
        log_prob = policy.log_prob(action).sum()
        old_log_probs.append(log_prob.detach() + 0.3 * torch.randn(()))
        ratio = log_prob.exp() / old_log_probs[-1].exp()
        cases.add((bool(advantage > 0), bool(ratio > 1.15), bool(ratio < 0.85)))
        gain = advantage * (min(ratio, 1.15) if advantage > 0 else max(ratio, 0.85))
        error = through(model.critic, x, torch.tanh)[0] - target
        loss -= (gain - 0.7 * error**2 + 0.05 * policy.entropy().sum()) / ROWS
    assert len(cases) == 6

    terms = algorithm.gradient_step(LR, Inputs([obs]), (actions, torch.stack(old_log_probs), advantages, returns))
    torch.testing.assert_close(terms["policy_loss"] + 0.7 * terms["value_loss"] - 0.05 * terms["entropy"], loss)
    assert_took_gradient(algorithm.optimizer, loss, model.parameters())


def test_dqn_picks_with_the_online_network_and_values_with_the_target():
    """Van Hasselt et al. (2016), on the dueling head of Wang et al. (2016)."""
    algorithm = shaken({"name": "dqn", "max_grad_norm": 1e9}, spaces.Discrete(4))
    online, target = copy.deepcopy(algorithm.model.network), algorithm.target.network.network
    batch, weights = transitions(torch.randint(4, (ROWS, 1)).float()), torch.rand(ROWS)

    def q_values(network, x):
        value, *advantages = through(network, x, torch.relu)
        return [value + advantage - sum(advantages) / 4 for advantage in advantages]

    errors, loss, disputed = [], 0, 0
    for i in range(ROWS):
        ours, theirs = q_values(online, batch.next_obs[0][i]), q_values(target, batch.next_obs[0][i])
        best = ours.index(max(ours))
        disputed += best != theirs.index(max(theirs))
        wanted = batch.returns[i] + batch.discounts[i] * theirs[best]
        errors.append(error := q_values(online, batch.obs[0][i])[int(batch.actions[i])] - wanted)
        loss += weights[i] * (error**2 / 2 if abs(error) < 1 else abs(error) - 0.5) / ROWS
    assert disputed > 5

    torch.testing.assert_close(algorithm.gradient_step(LR, batch, weights)["errors"], torch.stack(errors))
    assert_took_gradient(algorithm.optimizer, loss, online.parameters())


@pytest.mark.parametrize(("centre", "gain"), [(0.0, 1.0), (-0.5, 0.1)])
def test_sac_follows_its_soft_targets(centre, gain):
    """Equations 3, 5, 7 and 18 of Haarnoja et al. (2018). With a zoom, all is in terms of the zoomed action."""
    algo = {"name": "sac", "effort": "low", "target_rate": 0.2, "max_grad_norm": 1e9}
    algorithm = shaken(algo, BOX if gain == 1 else spaces.Box(-100, 100, (2,)))
    if gain != 1:
        algorithm.model.zoom.centre[:], algorithm.model.zoom.gain[:] = centre, gain
    actor, critics, targets, log_alpha = copy.deepcopy(
        (algorithm.model.network, algorithm.critics, algorithm.target.network, algorithm.log_temperature)
    )
    batch, noise, alpha = transitions(torch.rand(ROWS, 2) * 2 - 1), torch.randn(2, ROWS, 2), log_alpha.exp().item()
    terms = algorithm.gradient_step(LR, batch, noise)

    def sample(x, epsilon):
        mean, log_std = through(actor, x, torch.relu).double().chunk(2)
        slope = gain / (1 - centre**2)
        normal = Normal(math.atanh(centre) + slope * mean, slope * log_std.clamp(max=2).exp())
        squash = TanhTransform(cache_size=1)
        action = squash(normal.loc + normal.scale * epsilon)
        log_prob = TransformedDistribution(normal, [squash]).log_prob(action) + math.log(gain)
        return action.float(), log_prob.sum().float()

    def q_values(twins, x, action):
        inputs = torch.cat([x, (action - centre) / gain])
        return [through(network, inputs, torch.relu)[0] for network in (twins.first, twins.second)]

    q_loss = policy_loss = alpha_loss = 0
    for i, (x, following) in enumerate(zip(batch.obs[0], batch.next_obs[0], strict=True)):
        action, log_prob = sample(following, noise[0, i])
        wanted = batch.returns[i] + batch.discounts[i] * (min(q_values(targets, following, action)) - alpha * log_prob)
        q_loss += sum((q - wanted.detach()) ** 2 for q in q_values(critics, x, batch.actions[i])) / 2 / ROWS
        action, log_prob = sample(x, noise[1, i])
        policy_loss += (alpha * log_prob - min(q_values(algorithm.critics, x, action))) / ROWS
        alpha_loss -= log_alpha * (log_prob.detach() - 2) / ROWS

    torch.testing.assert_close([terms["q_loss"], terms["policy_loss"]], [q_loss, policy_loss], rtol=1e-4, atol=1e-5)
    assert_took_gradient(algorithm.critic_optimizer, q_loss, critics.parameters())
    assert_took_gradient(algorithm.optimizer, policy_loss + alpha_loss, [*actor.parameters(), log_alpha])
    followed = [0.8 * a + 0.2 * b for a, b in zip(targets.parameters(), algorithm.critics.parameters(), strict=True)]
    torch.testing.assert_close(list(algorithm.target.parameters()), followed)


def noisy_encoder(space):
    return nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Dropout(0.5))


@pytest.mark.parametrize(
    ("algo", "source"), [({"name": "dqn", "target_every": 1}, "model"), ({"name": "sac"}, "critics")]
)
def test_target_networks_are_evaluated_and_get_the_buffers(algo, source):
    algo = {**algo, "learning_starts": 0, "replay_ratio": 1 / 64}
    algorithm = build(algo, BOX, BOX if source == "critics" else None, ENVS, model={"encoder": noisy_encoder})
    ours, theirs = algorithm.target.network.encoder.module, getattr(algorithm, source).encoder.module
    algorithm.eval()
    modes = []
    for module in (ours, algorithm.model.encoder.module):
        module.register_forward_hook(lambda module, *_: modes.append((torch.is_grad_enabled(), module.training)))
    algorithm.update(batch_of(algorithm, 5 + torch.randn(STEPS + 1, ENVS, 2).numpy()), 0)
    assert set(modes) == {(False, False), (True, True)}, "only the passes that are learned from are in training mode"
    assert theirs[1].running_mean.any()
    torch.testing.assert_close(dict(ours.named_buffers()), dict(theirs.named_buffers()))


def test_sac_starts_with_the_noise_that_is_asked_for():
    model = build({"name": "sac"}, BOX, BOX, model={"initial_log_std": -3}).model
    actions = model.act([torch.zeros(2000, 2)], torch.zeros(2000, 0), torch.randn(2000, 2), torch.zeros(2000))[0]
    assert actions.std().item() == pytest.approx(math.exp(-3), rel=0.1)


def test_the_value_weight_of_a2c_is_on_the_whole_squared_error():
    algorithm = build({"name": "a2c", "normalize_rewards": False, "gamma": 0, "value_weight": 0.5}, envs=ENVS)
    terms = algorithm.gradient_step(LR, batch_of(algorithm, rewards=3))
    assert terms["value_loss"].item() == pytest.approx(9)


def test_float32_turns_off_tf32_in_cudnn_too():
    for precision in ("tf32", "float32"):
        set_precision(nn.Identity(), precision)
        assert torch.backends.cudnn.allow_tf32 == torch.backends.cuda.matmul.allow_tf32 == (precision == "tf32")
