"""The residual networks and the categorical critic, against slow transcriptions, and what `algo.effort` chooses."""

import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.distributions import Normal, TanhTransform, TransformedDistribution

from asyncrl import Config
from asyncrl.errors import Phase
from asyncrl.models.residual import unit_rows
from asyncrl.models.values import VALUE_RANGE, BinnedValues
from asyncrl.telemetry.bottleneck import TimeSplit
from tests.harness import QUICK, env
from tests.test_algorithms import build
from tests.test_losses import LR, ROWS, assert_took_gradient, shaken, transitions
from tests.test_scales import ENVS, batch_of
from tests.test_spaces import BOX

BINS = torch.linspace(-5, 5, 101)


def projected(probabilities, reward, discount):
    """Equation 7 of Bellemare et al. (2017)."""
    moved = (reward + discount * BINS).clamp(-5, 5)
    return torch.stack([((1 - (moved - z).abs() / 0.1).clamp(0, 1) * probabilities).sum() for z in BINS]).detach()


def test_sac_learns_the_projected_distribution_of_its_lower_critic():
    algorithm = shaken({"name": "sac", "max_grad_norm": 1e9}, BOX)
    actor, critics, targets, log_alpha = copy.deepcopy(
        (algorithm.model.network, algorithm.critics, algorithm.target.network, algorithm.log_temperature)
    )
    batch, noise, alpha = transitions(torch.rand(ROWS, 2) * 2 - 1), torch.randn(2, ROWS, 2), log_alpha.exp().item()
    algorithm.gradient_step(LR, batch, noise)

    def sample(x, epsilon):
        mean, log_std = actor(x[None])[0].double().chunk(2)
        normal, squash = Normal(mean, log_std.clamp(max=2).exp()), TanhTransform(cache_size=1)
        action = squash(normal.loc + normal.scale * epsilon)
        return action.float(), TransformedDistribution(normal, [squash]).log_prob(action).sum().float()

    def distributions(twins, x, action):
        return [network(torch.cat([x, action])[None])[0].softmax(0) for network in (twins.first, twins.second)]

    q_loss = actor_loss = 0
    wanted_entropy = 2 * Normal(0.0, 0.15).entropy()
    for i, (x, following) in enumerate(zip(batch.obs[0], batch.next_obs[0], strict=True)):
        action, log_prob = sample(following, noise[0, i])
        lower = min(distributions(targets, following, action), key=BINS.dot)
        wanted = projected(lower, batch.returns[i] - batch.discounts[i] * alpha * log_prob, batch.discounts[i])
        q_loss -= sum(wanted @ p.log() for p in distributions(critics, x, batch.actions[i])) / 2 / ROWS
        action, log_prob = sample(x, noise[1, i])
        actor_loss += (alpha * log_prob - min(map(BINS.dot, distributions(algorithm.critics, x, action)))) / ROWS
        actor_loss -= log_alpha * (log_prob.detach() + wanted_entropy) / ROWS

    assert_took_gradient(algorithm.critic_optimizer, q_loss, critics.parameters())
    assert_took_gradient(algorithm.optimizer, actor_loss, [*actor.parameters(), log_alpha])


def test_dqn_acts_on_the_highest_mean_and_learns_the_projected_distribution():
    algorithm = shaken({"name": "dqn", "effort": "medium", "max_grad_norm": 1e9}, spaces.MultiDiscrete([2, 3]))
    online, target = copy.deepcopy(algorithm.model.network), algorithm.target.network.network
    batch, weights = transitions(torch.stack([torch.randint(n, (ROWS,)) for n in (2, 3)], 1).float()), torch.rand(ROWS)

    def distributions(network, x):
        logits, first, second = network(x[None])[0].split([101, 2, 3])
        tilts = {(a, b): first[a] - first.mean() + second[b] - second.mean() for a in range(2) for b in range(3)}
        return {action: (logits + tilt * BINS).softmax(0) for action, tilt in tilts.items()}

    errors, loss = [], 0
    for i in range(ROWS):
        ours, theirs = (distributions(network, batch.next_obs[0][i]) for network in (online, target))
        wanted = projected(theirs[max(ours, key=lambda a: ours[a] @ BINS)], batch.returns[i], batch.discounts[i])
        found = distributions(online, batch.obs[0][i])[tuple(batch.actions[i].long().tolist())]
        errors.append((found - wanted) @ BINS)
        loss -= weights[i] * (wanted @ found.log()) / ROWS

    terms = algorithm.gradient_step(LR, batch, weights)
    torch.testing.assert_close(terms["errors"], torch.stack(errors), rtol=1e-3, atol=1e-4)
    assert_took_gradient(algorithm.optimizer, loss, online.parameters())


def test_a_target_keeps_its_mass_and_within_the_range_its_mean():
    torch.manual_seed(0)
    values, logits, discounts = BinnedValues(), 3 * torch.randn(500, 101), torch.rand(500)
    returns = (torch.rand(500) * 2 - 1) * (1 - discounts) * VALUE_RANGE
    target = values.target(logits, returns, discounts)
    torch.testing.assert_close(target @ BINS, returns + discounts * values.mean(logits), rtol=0, atol=1e-4)
    for far in (1.0, 1e30):
        torch.testing.assert_close(values.target(logits, far * returns, discounts).sum(1), torch.ones(500))


def test_the_rows_of_blocks_keep_their_length():
    algorithm = shaken({"name": "sac"}, BOX)
    algorithm.gradient_step(LR, transitions(torch.rand(ROWS, 2)), torch.randn(2, ROWS, 2))
    lengths = torch.cat([weight.norm(dim=1) for weight in unit_rows(algorithm.model) + unit_rows(algorithm.critics)])
    torch.testing.assert_close(lengths, torch.ones(3 * (16 + 8)))


@pytest.mark.parametrize("outlier", [0, 1e9])
def test_the_bins_hold_values_beyond_a_time_limit_and_one_outlier_does_not_widen_them(outlier):
    algo = {"name": "dqn", "effort": "medium", "normalize_rewards": False, "learning_starts": 10**6}
    algorithm = build(algo, envs=ENVS)
    for i in range(30):
        batch = batch_of(algorithm, rewards=7)
        batch.terminated[:], batch.truncated[::4] = False, True
        batch.final_obs = [torch.zeros(int(batch.truncated.sum()), 2)]
        batch.rewards[0, 0] += outlier * (i == 20)
        algorithm.learn_from(batch, 0)
    value = algorithm.scale_rewards(torch.tensor(7 / (1 - 0.99))).item()
    assert 0.7 * VALUE_RANGE < value < 0.9 * VALUE_RANGE


@pytest.mark.parametrize("name", ["dqn", "sac"])
def test_more_effort_is_more_arithmetic_and_yields_to_a_setting(name):
    action_space, costs = BOX if name == "sac" else None, []
    for effort in ("low", "medium", "high"):
        algorithm = build({"name": name, "effort": effort}, BOX, action_space)
        costs.append(algorithm.settings.replay_ratio * len(algorithm.optimizer.flat))
        assert build({"name": name, "effort": effort, "replay_ratio": 3}, BOX, action_space).settings.replay_ratio == 3
    assert (np.diff(costs) > 0).all()


def test_a_resume_cannot_change_the_effort(cli):
    cli.run(env("Plain"), *QUICK, "algo={name: dqn}", "total_steps=64")
    assert "began with algo.effort=low" in cli.run("--resume", "total_steps=128", "algo.effort=high", code=2).stderr


def test_ppo_spends_more_on_each_step_with_more_effort_and_yields_to_a_setting():
    costs = []
    for effort in ("low", "medium", "high"):
        algorithm = build({"effort": effort}, BOX, BOX)
        costs.append(algorithm.settings.epochs * len(algorithm.optimizer.flat))
        assert algorithm.config.model.initial_log_std == (0 if effort == "low" else -0.5)
        assert build({"effort": effort}, BOX, BOX, model={"initial_log_std": 0}).config.model.initial_log_std == 0
    assert (np.diff(costs) > 0).all()


@pytest.mark.slow
def test_what_an_effort_chose_is_stored_and_survives_a_resume(cli):
    cli.run("Pendulum-v1", *QUICK, "algo.effort=medium", "total_steps=64")
    run = cli.run("--resume", "total_steps=128")
    assert all(x in (run.dir / "config.yaml").read_text() for x in ("network: residual", "initial_log_std: -0.5"))


@pytest.mark.parametrize(
    ("algo", "steps_per_s", "bounded", "expected"),
    [
        ({}, 50_000, True, None),
        ({}, 1000, True, "algo.name=ppo algo.effort=medium"),
        ({}, 10, False, "algo.name=ppo algo.effort=medium"),
        ({"effort": "medium"}, 10, False, None),
        ({"effort": "medium"}, 10, True, "algo.name=sac algo.effort=medium"),
        ({"name": "sac", "effort": "low"}, 10, True, "algo.name=sac algo.effort=medium"),
        ({"name": "sac"}, 10, True, None),
        ({}, 10, None, None),
    ],
)
def test_an_idle_learner_is_advised_to_spend_more(algo, steps_per_s, bounded, expected):
    split = TimeSplit()
    for _ in range(20):
        split.sample([Phase.STEP], learning=False)
    advice = split.verdict(Config(env="x", algo=algo), steps_per_s, bounded)["advice"]
    assert expected in advice if expected else "algo.effort" not in advice


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("words", "expected"),
    [((), ("sac", "medium")), (("algo.name=ppo",), ("ppo", "medium")), (("algo.name=a2c",), (None, None))],
)
def test_check_recommends_by_the_time_of_a_step_and_keeps_a_chosen_algorithm(cli, words, expected):
    (cli.folder / "slow.py").write_text(
        "import gymnasium, time\n"
        "def make():\n"
        "    env = gymnasium.make('Pendulum-v1')\n"
        "    return gymnasium.wrappers.TransformReward(env, lambda r: time.sleep(0.01) or r)\n"
    )
    suggested = cli.json("check", "slow.py:make", "env.count=2", *words, "--steps", 10)["suggested"]
    assert (suggested.get("algo.name"), suggested.get("algo.effort")) == expected


@pytest.mark.slow
def test_a_run_that_never_started_gets_the_choices_of_its_effort_when_it_is_resumed(cli):
    (cli.folder / "late.py").write_text("def make():\n    raise ValueError('not yet')\n")
    cli.run("late.py:make", *QUICK, "algo.effort=medium", "total_steps=64", code=1)
    (cli.folder / "late.py").write_text("import gymnasium\ndef make():\n    return gymnasium.make('Pendulum-v1')\n")
    assert "initial_log_std: -0.5" in (cli.run("--resume").dir / "config.yaml").read_text()
