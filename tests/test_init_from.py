"""A new run from trained weights."""

import shutil

import psutil
import pytest
import torch
from gymnasium import spaces

import asyncrl
from asyncrl.config.sources import from_keywords
from asyncrl.config.validate import validate
from asyncrl.learner.loading import inherit
from asyncrl.storage.initial import starting_point
from tests.harness import env
from tests.untrained import algorithm_for, saved

BOX, TWO = spaces.Box(-1, 1, (2,)), spaces.Discrete(2)
GUESS = env("Guess", "steering")
SMALL = {"env.count": 4, "workers.count": 1, "algo.rollout_steps": 32, "progress": False, "seed": 1}


def test_a_privileged_policy_is_trained_and_then_goes_on_under_another_algorithm():
    trained = asyncrl.train(
        GUESS,
        dir="first",
        env={"kwargs": {"offset": 500, "unit": 10}},
        model={"hidden": [16], "critic_only": ["hidden"]},
        algo={"lr": 0.01},
        eval={"every_steps": 10_000, "env": {"kwargs": {"privileged": False}}},
        total_steps=2560,
        **SMALL,
    )
    assert trained["evaluation"]["info"] == {"is_success": 1}
    policy = asyncrl.load_policy("first")
    values = [policy.value({"cue": [501], "hidden": {"bonus": [bonus]}}) for bonus in (0, 4)]
    assert values == pytest.approx([10, 50], abs=4)

    rows = []
    tuned = {"dir": "second", "init_from": "first", "env": {"kwargs": {"offset": 500.1, "unit": 10}}, **SMALL}
    tuned |= {"algo.name": "impala", "on_event": lambda event, run: rows.append(event)}
    asyncrl.train(GUESS, total_steps=256, **tuned)
    updates = [row for row in rows if row["event"] == "update"]
    assert [(row["steps"], row["updates"], row["lr"]) for row in updates] == [(128, 1, 1e-3), (256, 2, 5e-4)]
    assert min(row["info/is_success"] for row in updates) > 0.9
    assert asyncrl.load_policy("second").probabilities({"cue": [501.1]}, [1, 1, 0])[1] > 0.9

    shutil.rmtree("first")
    assert asyncrl.train(GUESS, resume=True, total_steps=384, **tuned)["updates"] == 3
    assert "init_from is not used" in next(row for row in rows if row["event"] == "resumed")["message"]


@pytest.mark.slow
async def test_a_learner_that_is_lost_before_any_checkpoint_starts_from_the_same_weights(tmp_path):
    algorithm = algorithm_for(BOX, TWO)
    source = saved(algorithm, tmp_path / "source.ckpt").path
    settings = {**SMALL, "algo.lr": 0}
    async with asyncrl.start(env("Plain"), dir="run", init_from=source, **settings) as run:
        async for event in run.events():
            if event["event"] == "started":
                source.unlink()
                psutil.Process(run.status()["learner"]["pid"]).kill()
            if event["event"] == "restored":
                await run.checkpoint()
                break
    assert all(
        map(torch.equal, asyncrl.load_policy("run").model.parameters(), algorithm.model.parameters(), strict=True)
    )


@pytest.mark.parametrize(("old", "new"), [("ppo", "a2c"), ("impala", "ppo"), ("dqn", "dqn"), ("sac", "sac")])
def test_all_that_was_learned_is_taken_and_no_optimiser(tmp_path, old, new):
    action = BOX if old == "sac" else TWO
    source, heir = algorithm_for(BOX, action, old), algorithm_for(BOX, action, new, seed=1)
    with torch.no_grad():
        for tensor in source.state_dict().values():
            tensor.add_(True if tensor.dtype is torch.bool else 10**6)
    inherit(heir, saved(source, tmp_path / "a.ckpt", steps=10**6))
    theirs = source.state_dict()
    for name, tensor in heir.state_dict().items():
        if "optimizer" in name:
            assert not tensor.any()
        elif name in theirs:
            assert torch.equal(tensor, theirs[name]), name


def test_a_batch_from_a_changed_env_does_not_make_young_statistics_lurch(tmp_path):
    source, heir = algorithm_for(BOX, TWO), algorithm_for(BOX, TWO)
    batch = torch.randn(heir.settings.rollout_steps, 2, 1, 2)
    source.model.encoder.parts[0].moments.observe(batch, torch.arange(2))
    inherit(heir, saved(source, tmp_path / "a.ckpt", steps=len(batch) * 2))
    moments = heir.model.encoder.parts[0].moments
    before = moments(batch)
    moments.observe(batch + 2, torch.arange(2))
    assert (moments(batch) - before).abs().max() < 0.1


def test_what_does_not_fit_is_refused_by_name(tmp_path):
    source = saved(algorithm_for(BOX, TWO, "dqn", hidden=[8]), tmp_path / "a.ckpt")

    def start(**settings):
        return starting_point(validate(from_keywords({"env": "x", "init_from": "a.ckpt", **settings})))[0]

    assert (start().model.hidden, start().model.activation) == ([8], "relu")
    with pytest.raises(asyncrl.ConfigError, match=r"(?s)encoder was not set.*hidden is \[9\], and was \[8\].*tanh"):
        start(model={"hidden": [9], "activation": "tanh", "encoder": "a:b"})
    with pytest.raises(asyncrl.ConfigError, match=r"init_from: .*nowhere holds no checkpoint"):
        start(init_from="nowhere")
    with pytest.raises(asyncrl.ConfigError, match=r"Set algo\.name=dqn"):
        inherit(algorithm_for(BOX, TWO, hidden=[8]), source)
    with pytest.raises(asyncrl.ConfigError, match=r"init_from.*observation is Box\(3,\)"):
        asyncrl.train(env("Plain"), dir="run", env={"kwargs": {"size": 3}}, init_from=source.path, **SMALL)
    assert not (tmp_path / "run").exists()
