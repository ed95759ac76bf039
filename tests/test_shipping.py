"""What leaves a run: TensorBoard files, video and ONNX. And a notebook as its host."""

import sys

import numpy as np
import pytest
import torch
from gymnasium import spaces

import asyncrl
from asyncrl import Config, extras
from asyncrl.algorithms import load_algorithm
from asyncrl.config.stored import to_yaml
from asyncrl.errors import Phase
from asyncrl.policy.saved import Policy
from asyncrl.storage.checkpoints import Checkpoint
from asyncrl.telemetry.bottleneck import TimeSplit
from tests.harness import QUICK, env, need
from tests.test_spaces import BOX, checked


def test_tensorboard_reads_what_was_logged_across_a_resume(cli):
    need("tensorboard")
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    words = ("log={tensorboard: true, info_keys: [step, note, absent]}", "env.kwargs.length=7")
    cli.run(env("Plain"), *QUICK, *words, "total_steps=320")
    (cli.folder / "run/checkpoints/step-000000000320.ckpt").rename(cli.folder / "early.ckpt")
    run = cli.run("--resume", "total_steps=160")  # with no checkpoint it starts over, and the old points must go
    reader = EventAccumulator(str(run.dir / "tensorboard")).Reload()
    assert [(point.step, point.value) for point in reader.Scalars("info/step")] == [(32 * n, 7) for n in range(1, 6)]
    assert [point.value for point in reader.Scalars("entropy")] == pytest.approx(
        [row["entropy"] for row in run.metrics]
    )
    assert [name for name in run.metrics[-1] if name.startswith("info/")] == ["info/step"]


def test_eval_records_the_first_episode(cli):
    need("imageio_ffmpeg")
    import imageio.v2 as imageio

    (cli.folder / "film.py").write_text(
        "import gymnasium, numpy\n"
        "class Fading(gymnasium.Env):\n"
        "    observation_space = action_space = gymnasium.spaces.Discrete(2)\n"
        "    def __init__(self, render_mode=None): self.render_mode = render_mode\n"
        "    def reset(self, seed=None): self.t = 0; return 0, {}\n"
        "    def step(self, action): self.t += 1; return 0, 1, self.t == 5, False, {}\n"
        "    def render(self): return numpy.full((32, 48, 3), 40 * self.t, 'uint8')\n"
    )
    cli.run("film.py:Fading", *QUICK, "total_steps=32")
    assert "5 ± 0 over 3 episodes" in cli("eval", "run", "--episodes", 3, "--video", "out.mp4").stdout
    assert [frame.mean() for frame in imageio.mimread("out.mp4")] == pytest.approx(range(0, 201, 40), abs=4)
    assert "no rgb_array" in cli("eval", "run", f"env.id={env('TruncationProbe')}", "--video", "no.mp4", code=2).stderr


def test_a_missing_extra_is_named_before_any_work(tmp_path, monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda name: None)
    with pytest.raises(asyncrl.ConfigError, match=r"pip install '.\[tensorboard\]'"):
        asyncrl.train("CartPole-v1", log={"tensorboard": True})
    assert not list(tmp_path.iterdir())


def test_export_from_the_command_line(cli):
    need("onnxruntime")
    import onnx
    import onnxruntime

    cli.run("Pendulum-v1", *QUICK, "total_steps=320")
    assert cli("export", "run", "p.onnx").stdout == "p.onnx: observation -> action\n"
    assert [path.name for path in cli.folder.glob("p.*")] == ["p.onnx"] and b"asyncrl/" not in (
        cli.folder / "p.onnx"
    ).read_bytes()
    assert [entry.version for entry in onnx.load("p.onnx").opset_import] == [20]
    obs, policy = np.random.default_rng(0).normal(size=(300, 3)).astype("f"), asyncrl.load_policy("run")
    (actions,) = onnxruntime.InferenceSession("p.onnx").run(None, {"observation": obs})
    np.testing.assert_allclose(actions, [policy.act(row) for row in obs], atol=1e-5)


NESTED = spaces.Dict(
    a=spaces.Box(-5, 5, (3,), np.float64),
    b=spaces.Tuple([spaces.Discrete(4, start=-1), spaces.Box(0, 255, (2, 36, 36), np.uint8)]),
)
MIXED = spaces.Dict(pick=spaces.MultiDiscrete([2, 3], start=[-1, 5]), push=spaces.Box(10, 20, (2,)))


@pytest.mark.parametrize(
    ("name", "observation_space", "action_space", "model"),
    [
        ("ppo", NESTED, MIXED, {"memory": "lstm", "feed_previous": True}),
        ("impala", BOX, spaces.Discrete(3), {"memory": "gru"}),
        ("a2c", BOX, spaces.MultiBinary(2), {}),
        ("dqn", BOX, spaces.Discrete(4, start=2), {}),
        ("sac", BOX, spaces.Box(0, 7, (2, 2)), {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_onnx_agrees_with_load_policy(tmp_path, name, observation_space, action_space, model):
    need("onnxruntime")
    import onnxruntime

    from asyncrl.policy.export import export

    random, masked = np.random.default_rng(0), name != "sac"
    described = checked(observation_space, action_space, {"action_mask": None} if masked else None)[0].spaces
    kind, config = load_algorithm(Config(env={"id": "x", "count": 2}, algo={"name": name}, model=model))
    config = config.filled(kind.defaults(config, described))
    torch.manual_seed(0)
    state = {
        f"model.{k}": v + 0.1 * torch.randn_like(v) if v.is_floating_point() else v
        for k, v in kind.build_model(config, described).state_dict().items()
    }
    torch.save(state, tmp_path / "state")
    policy = Policy(
        Checkpoint(
            tmp_path, {"config": to_yaml(config), "spaces": described.description}, (tmp_path / "state").read_bytes()
        )
    )
    names, session = export(policy, tmp_path / "p.onnx"), onnxruntime.InferenceSession(tmp_path / "p.onnx")

    observation_space.seed(0)
    memory, seen = [np.zeros((1, policy.model.state_size), "f")] if model else [], set()
    for _ in range(20):
        obs, reward = observation_space.sample(), random.normal()
        mask = [
            np.roll([True, random.random() < 0.7, *[False] * (n - 2)], random.integers(n)) for n in described.choices
        ]
        expected = policy.act(obs, mask if masked else None, reward=reward)
        leaves = [obs["a"], *obs["b"]] if isinstance(obs, dict) else [obs]
        inputs = [np.asarray(x)[None] for x in leaves + ([np.concatenate(mask)] if masked else [])]
        inputs += [*memory, np.float32([reward])] if model else []
        outputs = session.run(None, dict(zip(names["inputs"], inputs, strict=True)))
        memory = [outputs.pop()] if model else []
        actual = described.action.assemble([x[0] for x in outputs])
        assert action_space.contains(actual)
        np.testing.assert_allclose(*(spaces.flatten(action_space, x) for x in (actual, expected)), atol=1e-3)
        seen.add(str(actual))
    assert len(seen) > 1


def test_a_real_notebook_kernel_trains_its_own_class_and_can_be_interrupted(tmp_path):
    need("ipykernel")
    from jupyter_client.manager import KernelManager

    manager, printed = KernelManager(), []
    manager.kernel_spec.argv[0] = sys.executable
    manager.start_kernel()
    client = manager.client()
    client.start_channels()

    def run(code, on_output=lambda text: None):
        def hook(message):
            printed.append(message["content"].get("text", ""))
            on_output(printed[-1])

        return client.execute_interactive(code, output_hook=hook, timeout=120)["content"]

    try:
        client.wait_for_ready(60)
        cell = (
            "import asyncrl, gymnasium\n"
            "class Mine(gymnasium.Wrapper):\n"
            "    def __init__(self): super().__init__(gymnasium.make('CartPole-v1'))\n"
            "async with asyncrl.start(Mine, total_steps=1000) as run:\n"
            "    print((await run.wait())['state'])\n"
        )
        assert run(cell)["status"] == "ok" and "finished" in "".join(printed)
        interrupts = []

        def interrupt_once_training(text):
            if "event=running" in text and " steps=0 " not in text and not interrupts:
                interrupts.append(manager.interrupt_kernel())

        assert (
            run("asyncrl.train(Mine, dir='second', total_steps=1e9)", interrupt_once_training)["ename"]
            == "KeyboardInterrupt"
        )
        assert list((tmp_path / "second/checkpoints").iterdir())
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.mark.parametrize(
    ("workers", "learning", "limit", "setting"),
    [
        ([Phase.STEP, Phase.RESET], False, "envs", "workers.count"),
        ([Phase.WAIT, Phase.WAIT, Phase.STEP], False, "inference", "workers.inference"),
        ([Phase.STEP, None], True, "learner", "algo.epochs"),
    ],
)
def test_the_busiest_side_is_named_as_the_limit(workers, learning, limit, setting):
    split = TimeSplit()
    for _ in range(20):
        split.sample(workers, learning)
    verdict = split.verdict(Config(env={"id": "x", "count": 8}, workers={"count": 2}))
    assert verdict["limit"] == limit and setting in verdict["advice"]
