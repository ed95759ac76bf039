"""What a release wrote opens, acts, evaluates and resumes in this version."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import asyncrl
from asyncrl.algorithms import load_algorithm
from asyncrl.config.sources import from_text
from asyncrl.config.validate import validate
from asyncrl.envs.spaces import Spaces
from asyncrl.learner.loading import inherit
from asyncrl.storage.initial import starting_point
from tests.harness import read_lines
from tests.stored.write import RUNS, STEPS, actions
from tests.untrained import saved


@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize("archive", sorted(Path(__file__).parent.glob("format-*.zip")), ids=lambda path: path.stem)
def test_a_released_run_acts_alike_and_goes_on(cli, archive, name):
    shutil.unpack_archive(archive)
    expected, rows = json.loads(Path(f"{name}.json").read_text()), read_lines(Path(name, "metrics.jsonl"))
    np.testing.assert_allclose(actions(name, name), expected["actions"], rtol=1e-4, atol=1e-4)
    assert asyncrl.evaluate(name, episodes=3)["returns"] == pytest.approx(expected["returns"], rel=1e-3)
    assert f"{STEPS:,} of {STEPS:,}" in cli("status", name).stdout

    _, source = starting_point(asyncrl.Config(env="x", init_from=name))
    kind, config = load_algorithm(validate(from_text(source.meta["config"])))
    spaces = Spaces(source.meta["spaces"])
    inherit(heir := kind(config, spaces, kind.build_model(config, spaces), lambda: None), source)
    assert actions(name, saved(heir, Path("heir.ckpt")).path) == actions(name, name)

    status = asyncrl.train(dir=name, resume=True, total_steps=STEPS + 256, algo={"lr": 0})
    assert (status["state"], status["steps"]) == ("finished", STEPS + 256)
    assert read_lines(Path(name, "metrics.jsonl"))[: len(rows)] == rows
    # With no learning, only the observation statistics have moved, and by little.
    after, before = np.array(actions(name, name)), np.array(expected["actions"])
    assert (np.abs(after - before) <= 0.1 * np.abs(before).max(0)).mean() > 0.85
    assert "max_restarts: null" in Path(name, "config.yaml").read_text(), "it now outlives an outage"
    if name in ("dqn", "sac"):
        assert "did not find its replay" in Path(name, "events.jsonl").read_text()
    if name == "a2c":
        assert "value_weight: 0.25" in Path(name, "config.yaml").read_text(), "the same loss as before"
    if name == "ppo":
        assert asyncrl.load_policy(name, best=True).act(np.zeros(4)) in (0, 1)
