"""The learner and central inference on CUDA. They skip where there is no GPU."""

import pytest
import torch

import asyncrl
from tests.harness import env
from tests.test_compile import weights

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
CASES = [("CartPole-v1", name) for name in ("ppo", "impala", "a2c", "dqn")] + [("Pendulum-v1", "sac")]


@pytest.mark.parametrize(("target", "name"), CASES)
def test_cuda_graphs_end_where_plain_steps_do(tmp_path, target, name):
    settings = {"algo": {"name": name, "lr": 1e-4}, "seed": 1, "deterministic": True, "total_steps": 6000}
    for graphs in (False, True):
        status = asyncrl.train(target, dir=str(graphs), learner={"device": "cuda", "compile": graphs}, **settings)
        assert (status["learner"]["device"], status["restarts"]) == ("cuda", 0)
    torch.testing.assert_close(weights(tmp_path / "True"), weights(tmp_path / "False"), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("memory", "precision"), [("none", "tf32"), ("lstm", "float32")])
def test_it_learns_with_central_inference_and_resumes_on_the_cpu(memory, precision):
    learner, model = {"device": "cuda", "precision": precision}, {"memory": memory}
    settings = {"workers": {"inference": "central"}, "algo": {"gamma": 0.5}, "total_steps": 40_000}
    assert (
        asyncrl.train(env("Counting", "counting"), dir="run", learner=learner, model=model, **settings)["return_mean"]
        > 4
    )
    assert asyncrl.train(dir="run", resume=True, learner={"device": "cpu"}, total_steps=44_000)["return_mean"] > 4
