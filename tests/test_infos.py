"""The user's own metrics, and the callback that takes them elsewhere."""

import json
import math
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

import asyncrl
from asyncrl.envs.infos import InfoReader
from asyncrl.telemetry.infos import ABSENT, NOT_A_NUMBER, InfoTally
from tests.harness import env

SMALL = {"algo": {"rollout_steps": 16, "epochs": 1}, "workers": {"count": 1}, "progress": False}
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Costs", {}),
        pytest.param("AwaitedCosts", {}, marks=slow),
        ("vector_of_costs", {"env.vector": True}),
        pytest.param("vector_of_costs", {"env.vector": True, "env.kwargs.mode": "SameStep"}, marks=slow),
    ],
)
def test_values_and_sums_are_exact_while_faults_cut_episodes(name, settings):
    events = []
    log = {
        "info_keys": ["cost.holding", "a.b", "cost.fine", "note"],
        "info_sums": ["cost.holding", "cost.fine", "cost", "typo"],
    }
    status = asyncrl.train(
        env(name, "steering"),
        env={"count": 2, "kwargs": {"raise_at": 19}},  # in step 3 of the fifth episode
        log=log,
        total_steps=256,
        on_event=lambda event, run: events.append((event, run.settings())),
        **SMALL,
        **settings,
    )
    assert status["episodes_cut"] > 2
    logged = {key: value for key, value in status["metrics"].items() if key.startswith("info")}
    assert logged.pop("info/is_success") == pytest.approx(0.5, abs=0.05)
    assert logged == {"info/cost.holding": 4, "info/a.b": 0.5, "info_sum/cost.holding": 10, "info_sum/cost.fine": 7}
    warnings = [event["action"] for event, _ in events if event["event"] == "warning" and event["who"] == "the env"]
    assert sorted(warnings) == [
        "gave an unusable 'cost' for info_sum/cost",
        "gave an unusable 'note' for info/note",
        "has given no 'cost.fine' for info/cost.fine",
        "has given no 'typo' for info_sum/typo",
    ]
    advice = next(event["report"] for event, _ in events if "'typo'" in event.get("action", ""))
    assert "Last steps have had a.b, cost.holding, is_success, note." in advice
    assert [event["updates"] for event, _ in events if event["event"] == "update"] == list(range(1, 9))
    assert events[-1][0]["event"] == "finished"
    resolved = next(settings for event, settings in events if event["event"] == "started")
    assert resolved["algo.lr"] == 1e-3 and '"auto"' not in json.dumps(resolved)


def test_an_async_callback_steers_the_run_and_its_error_stops_it():
    async def on_event(event, run):
        if event["event"] == "update" and event["updates"] == 1:
            await run.set({"algo.lr": 0.0})
        if event["event"] == "update" and event["lr"] == 0:
            raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        asyncrl.train(env("Plain"), dir="run", env={"count": 2}, on_event=on_event, **SMALL)
    assert asyncrl.load_policy("run").act([0, 0]) in (0, 1)


@slow
def test_a_request_that_comes_too_late_from_a_callback_is_dropped():
    async def on_event(event, run):
        if event["event"] == "finished":
            await run.set({"algo.lr": 0.0})

    status = asyncrl.train(env("Plain"), env={"count": 2}, total_steps=32, on_event=on_event, **SMALL)
    assert status["state"] == "finished" and not any(name.startswith("info") for name in status["metrics"])


@pytest.mark.parametrize("callback", [lambda event: None, "print"])
def test_a_callback_that_could_not_be_called_is_refused_before_anything_starts(tmp_path, callback):
    with pytest.raises(asyncrl.ConfigError, match=r"function of \(event, run\)"):
        asyncrl.train(env("Plain"), dir="run", on_event=callback)
    assert not (tmp_path / "run").exists()


def test_keys_reach_through_dicts_whose_names_have_dots():
    reader = InfoReader(("a.b.c", "a.x", "none", "nan"), ("a.b.c",))
    for _ in range(2):
        reader.add(info := {"a": {"y": 1}, "a.b": {"c": True}, "none": None, "nan": math.nan})
    assert reader.finish_episode(info) == pytest.approx([1, ABSENT, ABSENT, NOT_A_NUMBER, 2], nan_ok=True)
    assert math.isnan(reader.finish_episode({})[-1])


@given(st.lists(st.lists(st.sampled_from([ABSENT, 1.0, 3.0]), max_size=4), max_size=5))
def test_the_means_do_not_depend_on_how_episodes_are_batched(batches):
    tally, found = InfoTally(["x"], ["x"], patience=1), {}
    for batch in batches:
        for metric, values in tally.count([[value] * 3 for value in batch]).items():
            found.setdefault(metric, []).extend(values)
    episodes = [value for batch in batches for value in batch]
    given = [value for value in episodes if not math.isnan(value)]
    over_all = given and sum(given) / len(episodes)
    expected = {"info/x": fmean(given), "info/is_success": over_all, "info_sum/x": over_all} if given else {}
    assert {metric: fmean(values) for metric, values in found.items()} == pytest.approx(expected)
