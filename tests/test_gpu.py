"""The learner and central inference on CUDA. They skip where there is no GPU."""

import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces as gym

import asyncrl
from asyncrl.learner.fast.arguments import tensors_in
from asyncrl.learner.fast.recorded import RecordedStep
from asyncrl.learner.fast.stepper import Stepper
from asyncrl.models.precision import set_precision
from asyncrl.models.tensors import CPU
from asyncrl.policy.gpu_runner import GpuRunner
from asyncrl.policy.runner import ModelRunner
from tests.harness import env, read_lines
from tests.test_compile import ALGORITHMS, MIXED, first_step, weights

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
GPU = torch.device("cuda")


def on_both(algo, action_space, **more):
    """One algorithm on the CPU and on the GPU, each with the arguments of a gradient step."""
    (there, arguments), (here, _) = (first_step(algo, MIXED, action_space, device, **more) for device in (GPU, CPU))
    there.load_state_dict(here.state_dict())
    set_precision(there, "float32")
    arguments[0].fill_(1e-4)
    return (here, arguments), (there, copy.deepcopy(arguments, {id(x): x.cuda() for x in tensors_in(arguments)}))


@pytest.mark.parametrize(("algo", "action_space"), ALGORITHMS)
def test_a_graph_takes_the_steps_that_the_cpu_takes(algo, action_space):
    (here, arguments), (there, moved) = on_both(algo, action_space)
    before, stepper = here.optimizer.flat.clone(), Stepper(there, lambda: None, lambda: 0.0)
    for _ in range(24):
        here.gradient_step(*arguments)
        stepper(*moved)
    (shape,) = stepper._shapes.values()
    assert isinstance(shape.fast, RecordedStep), stepper.take_news()
    expected = here.optimizer.flat - before
    assert (there.optimizer.flat.cpu() - before - expected).norm() < 0.05 * expected.norm()


def test_a_step_that_cannot_be_recorded_is_taken_plainly():
    _, (there, moved) = on_both({"name": "a2c"}, gym.Discrete(3))
    plain = there.gradient_step
    there.gradient_step = lambda lr, *more: plain(there.scalar(lr.item()), *more)
    stepper = Stepper(there, lambda: None, lambda: 0.0)
    for _ in range(24):
        stepper(*moved)
    assert there.optimizer.steps == 24 and torch.randn(3, device=GPU).isfinite().all()


@pytest.mark.parametrize(
    ("algo", "action_space", "memory"),
    [(*case, "none") for case in ALGORITHMS] + [({"name": "ppo"}, gym.Discrete(3), kind) for kind in ("lstm", "gru")],
)
def test_central_inference_acts_as_the_cpu_does_for_any_number_of_rows(algo, action_space, memory):
    here, _ = first_step(algo, MIXED, action_space)
    model = here.build_model(here.config.updated({"model.memory": memory}), here.spaces).eval().requires_grad_(False)
    random, generator = np.random.default_rng(0), torch.Generator().manual_seed(0)
    set_precision(model, "float32")
    moved = copy.deepcopy(model).cuda()
    plain, graphs = ModelRunner(model, CPU, taped=False), GpuRunner(moved, GPU)
    for rows in (3, 8, 1, 20, 17, 3):
        for ours, theirs in zip(model.parameters(), moved.parameters(), strict=True):
            theirs.copy_(ours.add_(0.01 * torch.randn(ours.shape, generator=generator)))
        obs = [random.integers(0, 4, leaf.shape).astype(leaf.dtype) for leaf in here.spaces.new_rows(rows)]
        state = random.random((rows, model.state_size), np.float32)
        given = obs, state, random.integers(0, 4, rows), model.noise(rows, generator).numpy()
        for found, expected in zip(graphs(*given), plain(*given), strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-3)


@pytest.mark.parametrize(("target", "name"), [("CartPole-v1", "ppo"), ("CartPole-v1", "dqn"), ("Pendulum-v1", "sac")])
def test_a_deterministic_run_repeats(tmp_path, target, name):
    settings = {"algo": {"name": name}, "seed": 1, "deterministic": True, "total_steps": 3000}
    for folder in "ab":
        status = asyncrl.train(target, dir=folder, learner={"device": "cuda", "compile": True}, **settings)
        assert (status["learner"]["device"], status["restarts"]) == ("cuda", 0)
    torch.testing.assert_close(weights(tmp_path / "a"), weights(tmp_path / "b"), rtol=0, atol=0)


@pytest.mark.parametrize(("name", "memory"), [("ppo", "none"), ("ppo", "lstm"), ("impala", "gru"), ("dqn", "none")])
def test_it_learns_with_central_inference_and_resumes_on_the_cpu(tmp_path, name, memory):
    settings = {"workers": {"inference": "central"}, "algo": {"name": name, "gamma": 0.5}, "model": {"memory": memory}}
    counting = env("Counting", "counting")
    learner = {"device": "cuda", "compile": memory == "none"}
    status = asyncrl.train(counting, dir="run", learner=learner, total_steps=40_000, **settings)
    assert status["return_mean"] > 4 and status["restarts"] == 0
    assert not [event for event in read_lines(tmp_path / "run/events.jsonl") if event["event"] == "compile"]
    assert (
        asyncrl.train(dir="run", resume=True, learner={"device": "cpu", "compile": False}, total_steps=44_000)[
            "return_mean"
        ]
        > 4
    )
