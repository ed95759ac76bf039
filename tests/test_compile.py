"""The compiled gradient step, reduced precision, and what a GPU needs of a step."""

import copy
import json
import os

import pytest
import torch
from gymnasium import spaces as gym
from torch._subclasses.fake_tensor import FakeTensorMode

import asyncrl
from asyncrl.algorithms import load_algorithm
from asyncrl.config.validate import validate
from asyncrl.envs.describe import describe_env
from asyncrl.learner.fast.arguments import copied, tensors_in
from asyncrl.learner.fast.compiler import FACTS, CompiledStep, Mismatch
from asyncrl.learner.fast.stepper import Stepper
from asyncrl.learner.service import _trial_batch
from asyncrl.models.precision import set_precision
from asyncrl.models.tensors import to_tensor
from asyncrl.policy.saved import read_tensors
from asyncrl.rollout import Shapes
from asyncrl.storage import checkpoints
from tests.harness import eventually, need, read_lines

NUMBERS, PICTURE = gym.Box(-1, 1, (3,)), gym.Box(0, 255, (4, 36, 36), "uint8")
MIXED = gym.Dict({"numbers": NUMBERS, "picture": PICTURE, "choice": gym.Discrete(4)})
SMALL_SAC = {"name": "sac", "learning_starts": 0, "replay_ratio": 0.1, "minibatch_size": 16}


def weights(folder):
    return read_tensors(checkpoints.read(max((folder / "checkpoints").glob("step-*"))))


def news(folder):
    return [event["message"] for event in read_lines(folder / "events.jsonl") if event["event"] == "compile"]


@pytest.mark.slow
@pytest.mark.timeout(900)  # a residual sac builds two libraries, of minutes each on a busy machine
@pytest.mark.parametrize(
    ("env", "algo"),
    [
        pytest.param("CartPole-v1", {"name": "impala", "rollout_steps": 4}, marks=pytest.mark.slowest),
        pytest.param(
            "CartPole-v1",
            {"name": "dqn", "learning_starts": 0, "replay_ratio": 0.1, "target_every": 10},
            marks=pytest.mark.slowest,
        ),
        ("CartPole-v1", {"name": "ppo", "rollout_steps": 32, "minibatch_size": 16, "epochs": 2}),
        ("Pendulum-v1", {**SMALL_SAC, "effort": "low"}),
        pytest.param("Pendulum-v1", {**SMALL_SAC, "effort": "medium"}, marks=pytest.mark.slowest),
    ],
)
def test_a_compiled_run_ends_where_the_plain_one_does_and_is_cached(tmp_path, monkeypatch, env, algo):
    """SAC's step reads weights that it has just written, which a compiler must not reorder."""
    need(program="g++")
    settings = {"env": {"count": 4}, "algo": algo, "seed": 1, "total_steps": 512, "workers": {"count": 1}}
    if algo.get("effort") == "medium":
        settings["model"] = {"hidden": [32]}
    for name in (False, True):
        asyncrl.train(env, dir=str(name), deterministic=True, learner={"compile": name}, **settings)
    assert news(tmp_path / "False") == []
    assert "is compiled" in news(tmp_path / "True")[0]
    torch.testing.assert_close(weights(tmp_path / "True"), weights(tmp_path / "False"), rtol=1e-3, atol=1e-4)
    libraries = len(list((tmp_path / "cache/asyncrl").iterdir()))
    if algo.get("effort") == "medium":
        assert libraries == 2, "one with the actor's step, and one without"
        return
    assert libraries == 1

    asyncrl.train(env, dir="auto", **{**settings, "seed": 2, "algo": {**algo, "lr": 1e-4}})
    assert "is compiled" in news(tmp_path / "auto")[0], "too short to compile, so it can only have come from the cache"
    asyncrl.train(env, dir="other", **{**settings, "algo": {**algo, "max_grad_norm": 0.01}})
    assert news(tmp_path / "other") == [], "that setting is baked in"


@pytest.mark.slow
def test_a_long_run_goes_on_when_its_compiler_fails(cli, tmp_path):
    need(program="false")
    words = ("CartPole-v1", "algo.minibatch_size=16", "total_steps=1e9")
    run = cli.start(*words, env={**os.environ, "CXX": "false"})
    assert "in the background" in run.event("compile")["message"]
    # The step is traced first, beside a run that uses every core.
    assert "stays uncompiled" in eventually(lambda: run.events("compile")[1:], timeout_s=200)[0]["message"]
    assert run.training()["restarts"] == 0
    run.stop()
    assert not list((tmp_path / "cache/asyncrl").iterdir())


@pytest.mark.slow
def test_a_run_that_ends_while_it_compiles_leaves_no_files(cli, tmp_path):
    need(program="g++")
    run = cli.start("CartPole-v1", "algo.minibatch_size=16", "total_steps=1e9")
    run.event("compile")
    assert [path.name[:8] for path in (tmp_path / "cache/asyncrl").iterdir()] == ["scratch-"]
    run.stop()
    assert not list((tmp_path / "cache/asyncrl").iterdir())


def test_compiling_is_refused_where_it_cannot_be_honoured(cli):
    run = cli.run("CartPole-v1", "learner.compile=true", code=2, env={**os.environ, "CXX": "no-such-compiler"})
    assert "no C++ compiler" in run.stderr


def first_step(algo, observation_space, action_space, device="cpu", envs=4, **more):
    """An algorithm on `device`, and the arguments that its first gradient step gets."""
    env = type("Env", (), {"observation_space": observation_space, "action_space": action_space})
    spaces = describe_env(env, None, {})
    settings = {"env": {"id": "", "count": envs}, "algo": {**algo, "minibatch_size": 32}, **more}
    kind, config = load_algorithm(validate(settings))
    config = config.filled(kind.defaults(config, spaces))
    torch.manual_seed(0)
    plain, calls = kind(config, spaces, kind.build_model(config, spaces), lambda: None), []
    plain.step = lambda *arguments: calls.append(copied(arguments)) or plain.gradient_step(*arguments)
    shapes = Shapes(spaces.obs_specs, plain.model.action_size, plain.model.behaviour_size, plain.model.state_size, {})
    batch = _trial_batch(config, spaces, shapes).map(to_tensor)
    for leaf in batch.obs:
        leaf.copy_(torch.randint(200 if leaf.ndim > 3 else 2, leaf.shape))
    plain.trial(batch)
    model = kind.build_model(config, spaces)
    return kind(config, spaces, model.to(device), lambda: None), calls[0]


@pytest.mark.slow
def test_a_cached_library_serves_any_env_count_and_is_not_used_if_it_is_wrong(tmp_path):
    """DQN has an epsilon for each env, so the order of its tensors by size depends on `env.count`."""
    need(program="g++")

    def train(envs, compiled):
        """Returns the algorithm, its arguments and the news, after checking its weights against plain steps."""
        (fast, arguments), (plain, _) = (
            first_step({"name": "dqn"}, NUMBERS, gym.Discrete(2), envs=envs, learner={"compile": compiled})
            for _ in range(2)
        )
        arguments[0].fill_(1e-3)
        stepper = Stepper(fast, lambda: None, lambda: 0.0)
        for _ in range(20):
            stepper(*arguments)
            plain.gradient_step(*arguments)
        torch.testing.assert_close(fast.state_dict(), plain.state_dict(), rtol=1e-3, atol=1e-4)
        return fast, arguments, " ".join(stepper.take_news())

    for envs in (16, 4, 64, 1):
        algorithm, arguments, told = train(envs, True)
        assert "is compiled" in told and "removed" not in told
        (folder,) = (tmp_path / "cache/asyncrl").iterdir()

    facts = json.loads((folder / FACTS).read_text())
    (folder / FACTS).write_text(json.dumps({**facts, "inputs": {**facts["inputs"], "optimizer.flat": "other"}}))
    with pytest.raises(Mismatch, match=r"optimizer\.flat is torch\.float32"):
        CompiledStep(algorithm, arguments, folder)
    swap = {"optimizer.mean": "optimizer.square", "optimizer.square": "optimizer.mean"}
    swapped = {swap.get(name, name): form for name, form in facts["inputs"].items()}
    (folder / FACTS).write_text(json.dumps({**facts, "inputs": swapped}))
    assert "removed from the cache: it disagrees" in train(16, "background")[2]
    assert not folder.exists()


ALGORITHMS = [
    ({"name": "ppo"}, gym.Tuple([gym.Discrete(3), NUMBERS])),
    ({"name": "ppo", "objective": "kl"}, NUMBERS),
    ({"name": "impala"}, gym.Discrete(3)),
    ({"name": "a2c"}, NUMBERS),
    ({"name": "dqn"}, gym.MultiDiscrete([2, 3])),
    ({"name": "dqn", "effort": "medium"}, gym.Discrete(3)),
    ({"name": "sac"}, NUMBERS),
    ({"name": "sac", "effort": "low"}, NUMBERS),
]


@pytest.mark.filterwarnings("ignore:Accessing the data pointer")
@pytest.mark.parametrize(("algo", "action_space"), ALGORITHMS)
def test_a_step_stays_on_its_device_and_never_waits_for_it(algo, action_space):
    """Fake tensors refuse to mix devices, and have no values that could reach Python."""
    algorithm, arguments = first_step(algo, MIXED, action_space, "meta")
    with FakeTensorMode(allow_non_fake_inputs=True):
        moved = {id(x): torch.empty(x.shape, dtype=x.dtype, device="meta") for x in tensors_in(arguments)}
        terms = algorithm.gradient_step(*copy.deepcopy(arguments, moved))
    assert {term.device.type for term in terms.values()} == {"meta"}
    assert {tensor.device.type for tensor in algorithm.buffers()} == {"meta"}


def test_bfloat16_gives_nearly_the_same_gradient():
    gradients = []
    for precision in ("float32", "bfloat16"):
        algorithm, arguments = first_step({"name": "impala"}, PICTURE, gym.Discrete(3))
        set_precision(algorithm, precision)
        algorithm.gradient_step(*arguments)
        gradients.append(algorithm.optimizer.mean)
    assert 0 < (gradients[0] - gradients[1]).norm() < 0.1 * gradients[0].norm()
