"""Settings, as people write them."""

import collections
import dataclasses
import datetime
import runpy
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from asyncrl import Config, ConfigError
from asyncrl.config.live import changed
from asyncrl.config.sources import from_keywords, from_target, from_text, from_words, merge
from asyncrl.config.stored import to_yaml
from asyncrl.config.validate import validate
from tests.harness import ROOT

CLEAN = "env:\n  id: CartPole-v1\nalgo:\n  lr: 3e-4\ntotal_steps: 1e6\n"


def load(content, *words):
    Path("c.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
    return validate(merge(from_target("c.yaml"), from_words(words)))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("1e6", "1_000_000") + "workers:\n  # count: 3\n",
        "---\nenv: CartPole-v1\nalgo: {lr: 0.0003}",
    ],
)
def test_ordinary_spellings_give_one_result(content):
    config = load(content)
    assert (config.env.id, config.algo.lr, config.total_steps) == ("CartPole-v1", 3e-4, 1_000_000)


def test_words_are_yaml_and_override_the_file():
    config = load(CLEAN, "model.hidden=[8,4]", "algo.lr=auto", "env.kwargs.name=a=b", "seed=null")
    assert (config.model.hidden, config.algo.lr, config.env.kwargs) == ([8, 4], "auto", {"name": "a=b"})


def test_every_problem_is_listed_with_the_nearest_key():
    with pytest.raises(ConfigError) as caught:
        load(CLEAN, "algo.gama=0.9", "lr=1", "env.count=many", "algo.gamma=1.5", "total_steps=true", "algo.lr=.nan")
    lines = str(caught.value).splitlines()[1:]
    assert len(lines) == 6
    for expected in (
        "algo.gama: no such key. Did you mean algo.gamma?",
        "lr: no such key. Did you mean algo.lr?",
        "or auto; got 'many'",
        "algo.gamma: should be less than or equal to 1; got 1.5",
        "total_steps: should be a number; got True",
        "algo.lr: should be a finite number",
    ):
        assert any(expected in line for line in lines), lines


@pytest.mark.parametrize(
    ("content", "words", "expected"),
    [
        (CLEAN + "total_steps: 5\n", [], r"(?s)duplicate key.*line 6"),
        ("env:\n\tid: x\n", [], "line 2"),
        ("", [], "must hold settings"),
        ("algo: {lr: 1}", [], "env: is needed"),
        ("env: {id: null}", [], "env.id: is needed"),
        (CLEAN + "algo.gamma: 0.9\n", [], "nest the key"),
        ("env: &a {id: x, kwargs: {b: *a}}", [], "more than 32 deep"),
        ("env: " + "[" * 5000, [], "more than 32 deep"),
        ("a0: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(9)), [], "100,000 values"),
        (CLEAN + "#" * 200_000, [], "over 200,000 bytes"),
        (CLEAN.replace("id: ", "id:\xa0"), [], "no-break space on line 2"),
        (CLEAN + "seed: 2024-13-45", [], "line 6"),
        (CLEAN + "deterministic: !!bool maybe", [], "line 6"),
        ("# " + "é" * 80 + "\n" + CLEAN + "\x07", [], "line 7"),
        ("%YAML 1.3\n---\n" + CLEAN, [], "not valid YAML"),
        (CLEAN + "workers:\n  cuont: 2\n", [], r"Did you mean workers.count\? \(c.yaml, line 7\)"),
        (CLEAN.replace("3e-4", "0,0003"), [], r"got '0,0003' \(c.yaml, line 4\)"),
        (CLEAN, ["algo.lr=fast"], "got 'fast'$"),
        (CLEAN, ["cluster.address=local"], "host:port"),
        (CLEAN, ["workers.count=5000"], "1024"),
        (CLEAN.encode() + b"# caf\xe9\n", [], "line 6 is not UTF-8"),
        (CLEAN, ["env.kwargs.x=no"], "env.kwargs.x: no would reach the env as text.*Write false"),
        ("env: {id: x, wrappers: [{id: w, kwargs: {a: [None]}}]}", [], "kwargs.a.0: None .*Write null"),
        (CLEAN, ["total_steps"], "key=value"),
        (CLEAN, ["total_steps=1.5"], "total_steps"),
        (CLEAN, ["algo=3"], "algo: should hold"),
        (CLEAN, ["algo.name=pppo"], "algo.name: should be ppo"),
        (CLEAN, ["algo.replay_ratio=1"], "algo.replay_ratio: is a setting of dqn and sac only"),
        (CLEAN, ["algo.name=dqn", "algo.n_step=1"], "Did you mean algo.n_steps?"),
        (CLEAN, ["model.hidden=[64,0]"], "model.hidden.1"),
        (CLEAN, ["env.count=2", "workers.count=3"], r"workers.count \(3\) is more than env.count \(2\)"),
        (CLEAN, ["env.count=1e9"], "65536"),
        (CLEAN, ["env.kwargs.a=${env:ASYNCRL_UNSET}"], "ASYNCRL_UNSET is not set"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_settings_name_their_cause(content, words, expected):
    with pytest.raises(ConfigError, match=expected):
        load(content, *words)


def test_keywords_may_be_dotted():
    config = validate(from_keywords({"env": "CartPole-v1", "env.count": 3, "algo.lr": 0.5, "algo": {"epochs": 2}}))
    assert (config.env.id, config.env.count, config.algo.lr, config.algo.epochs) == ("CartPole-v1", 3, 0.5, 2)


def test_only_a_misspelt_live_key_gets_a_suggestion():
    with pytest.raises(ConfigError, match=r"algo\.clip_range: cannot be changed in this run\. These can: algo\.lr"):
        changed(load(CLEAN), {"algo.clip_range": 0.1})
    with pytest.raises(ConfigError, match=r"Did you mean algo\.lr"):
        changed(load(CLEAN), {"algo.lrr": 0.1})


def test_paths_are_relative_to_the_file(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/c.yaml").write_text("env: {id: 'e.py:E', wrappers: ['../w.py:W']}\nmodel: {encoder: 'n.py:f'}")
    config = validate(from_target("sub/c.yaml"))
    found = [config.env.id, config.env.wrappers[0].id, config.model.encoder]
    assert found == [f"{tmp_path}/sub/e.py:E", f"{tmp_path}/w.py:W", f"{tmp_path}/sub/n.py:f"]


def test_environment_variables_are_used_but_not_stored(monkeypatch):
    monkeypatch.setenv("SECRET", "0123456")
    monkeypatch.setenv("STEPS", "500")
    config = load(CLEAN, "env.kwargs.dsn=pw=${env:SECRET}", "total_steps=${env:STEPS}")
    assert (config.env.kwargs, config.total_steps) == ({"dsn": "pw=0123456"}, 500)
    stored = to_yaml(config.updated({"seed": 1}))
    assert "0123456" not in stored and "${env:STEPS}" in stored
    assert validate(from_text(stored)).env.kwargs == config.env.kwargs


def test_what_no_file_can_hold_must_be_passed_again():
    stored = from_text(to_yaml(Config(env={"id": lambda: None, "kwargs": {"data": object()}})))
    with pytest.raises(ConfigError, match=r"(?s)env.id: was <python lambda>.*env.kwargs.data"):
        validate(stored)


TIMES = st.datetimes().map(lambda time: time.replace(fold=0))
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.dates() | TIMES
VALUES = st.recursive(
    SCALARS, lambda below: st.lists(below) | st.lists(below).map(tuple) | st.dictionaries(SCALARS, below), max_leaves=8
)


@given(VALUES)
@example({"goal": (1, 2), "on": "no", "<<": "=", "z": (1.0, "1.0", 1e22, -0.0), "null": ()})
def test_an_argument_comes_back_as_it_went_in(value):
    stored = to_yaml(validate(from_target(Config(env={"id": "x", "kwargs": {"a": value}}))))
    assert repr(validate(from_text(stored)).env.kwargs["a"]) == repr(value)
    assert repr(load(stored).env.kwargs["a"]) == repr(value)


@dataclasses.dataclass
class Goal:
    x: int


@pytest.mark.parametrize(
    "value",
    [
        Goal(1),
        collections.namedtuple("Point", "x")(1),
        collections.OrderedDict(a=1),
        {(0, 1): "wall"},
        {1},
        np.float64(1),
        datetime.timedelta(1),
        datetime.datetime(2000, 1, 1, fold=1),
        Path("data"),
    ],
    ids=repr,
)
def test_any_other_argument_reaches_the_env_whole_and_must_be_passed_again(value):
    config = validate(from_target(Config(env={"id": "x", "kwargs": {"a": value}})))
    assert repr(config.env.kwargs["a"]) == repr(value)
    with pytest.raises(ConfigError, match=r"env\.kwargs\.a: was <python .* pass it again"):
        validate(from_text(to_yaml(config)))


@pytest.mark.parametrize("path", sorted([*ROOT.glob("configs/*.yaml"), *ROOT.glob("examples/**/*.yaml")]), ids=str)
def test_shipped_configs_load_and_round_trip(path, monkeypatch):
    monkeypatch.setenv("PRICES_DSN", "host=127.0.0.1")
    config = validate(from_target(path))
    assert validate(from_text(to_yaml(config))).model_dump() == config.model_dump()


def test_the_settings_page_is_current():
    script = runpy.run_path(str(ROOT / "docs/make_config_page.py"))
    assert script["PAGE"].read_text() == script["page"]()
