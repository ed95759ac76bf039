"""Reading runs and comparing them, on directories with known numbers."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import asyncrl
from asyncrl.results import comparison, metrics, plot
from asyncrl.results.intervals import estimate, t_factor
from asyncrl.results.journal import Journal
from asyncrl.results.record import RunRecord
from tests.harness import ROOT
from tests.swept import write_run


@pytest.mark.parametrize(("freedom", "published"), [(1, 12.706), (2, 4.303), (4, 2.776), (30, 2.042), (1000, 1.962)])
def test_the_t_factor_is_that_of_the_tables(freedom, published):
    assert t_factor(freedom) == pytest.approx(published, abs=1e-3)


def test_intervals_from_three_seeds_hold_the_true_mean_95_times_in_100():
    result = estimate(np.random.default_rng(0).normal(7, 2, (3, 20_000)))
    assert ((result.low < 7) & (result.high > 7)).mean() == pytest.approx(0.95, abs=0.005)


def test_groups_count_their_finished_seeds_and_say_what_they_left_out(cli):
    for seed, last in enumerate([10, 20, 30]):
        write_run(f"runs/slow-{seed}", [0, last], seed=seed, **{"algo.lr": 1e-4, "http.port": seed})
    write_run("runs/slow-killed", [-500], "failed", seed=3, **{"algo.lr": 1e-4})
    write_run("runs/deep/fast", [0, 40], seed=0, **{"algo.lr": 1e-2})
    write_run("runs/early", [99], "stopped", seed=0, **{"algo.lr": 1e-1})
    fast, slow, early = cli.json("compare", "runs", "runs/deep")
    assert [fast[key] for key in ("settings", "runs", "mean", "low", "high")] == [{"algo.lr": 1e-2}, 1, 40, None, None]
    assert (slow["settings"], slow["runs"], slow["notes"]) == ({"algo.lr": 1e-4}, 3, ["1 left out: failed"])
    assert [slow["mean"], slow["low"], slow["high"]] == pytest.approx([20, -4.841, 44.841], abs=1e-3)
    assert (early["finished"], early["notes"]) == (False, ["unfinished: stopped"])
    assert asyncrl.compare("runs", minimize=True)[0] == slow

    table = cli("compare", "runs", "--plot", "plot.svg").stdout.splitlines()
    assert table[2].split()[:7] == ["0.0001", "3", "200", "20.0", "-4.8", "to", "44.8"]
    assert "algo.lr=0.0001" in Path("plot.svg").read_text()
    assert len(cli.json("status", "runs")) == 6 and "runs/deep/fast" in cli("status", "runs/deep").stdout


def test_the_plot_has_the_mean_and_band_of_the_seeds_as_far_as_all_went():
    for seed, returns in enumerate([[1, 2, 3], [3, 6, 9, 100]]):
        write_run(f"runs/{seed}", returns, seed=seed)
    curves, _ = plot.draw(comparison.compare([Path("runs")], "return_mean"), "return_mean").axes
    assert curves.lines[0].get_xydata().tolist() == [[100, 2], [200, 4], [300, 6]]
    assert curves.collections[0].get_paths()[0].vertices[:, 1].max() == pytest.approx(6 + 12.706 * 3, abs=0.01)


def test_settings_that_only_follow_others_are_not_listed_and_secrets_are_masked():
    write_run("runs/a", [1], **{"algo.name": "ppo", "env.kwargs.dsn": "postgres://me:hunter22@a/db"})
    write_run("runs/b", [2], **{"algo.name": "dqn", "env.kwargs.dsn": "postgres://me:hunter22@b/db"})
    assert asyncrl.compare("runs")[0]["settings"] == {
        "algo.name": "dqn",
        "env.kwargs.dsn": "postgres://me:<secret>@b/db",
    }


def test_the_setting_with_most_values_comes_first_and_all_keep_their_stored_order():
    for number, lr in enumerate([0.1, 0.2, 0.3]):
        folder = write_run(f"runs/{number}", [number], **{"algo.lr": lr, "env.count": 2 if number else 1})
    assert list(asyncrl.compare("runs")[0]["settings"]) == ["algo.lr", "env.count"]
    assert next(iter(RunRecord.read(folder).settings)) == "env.id"


def test_a_total_that_has_no_curve_is_plotted_without_one():
    write_run("run", [1, 2])
    curves, ends = plot.draw(comparison.compare([Path("run")], "total_steps"), "total_steps").axes
    assert not curves.get_visible() and ends.get_ylabel() == "total_steps"


def test_a_run_that_never_started_joins_its_siblings_and_an_edited_one_does_not():
    for seed in (1, 2):
        edited = write_run(f"runs/{seed}", [seed], seed=seed, **{"algo.epochs": 4}) / "config.yaml"
    write_run("runs/unstarted", [], "failed", seed=3)
    assert [(group["runs"], group["notes"]) for group in asyncrl.compare("runs")] == [(2, ["1 left out: failed"])]
    edited.write_text(edited.read_text().replace("gamma: 0.99", "gamma: 0.5"))
    assert [group["settings"] for group in asyncrl.compare("runs")] == [{"algo.gamma": 0.5}, {"algo.gamma": 0.99}]


def test_other_metrics_and_mistakes():
    evaluations = [{"event": "evaluation", "steps": steps, "return_mean": steps / 10} for steps in (100, 200, 300)]
    write_run("run", [1, 2], events=[*evaluations, {"event": "restored", "steps": 200}])
    assert asyncrl.compare("run", metric="eval/return_mean")[0]["mean"] == 20
    assert asyncrl.compare("run", metric="entropy")[0]["mean"] == 0.5
    with pytest.raises(asyncrl.ConfigError, match="Did you mean entropy"):
        asyncrl.compare("run", metric="entropie")
    with pytest.raises(asyncrl.ConfigError, match="Cannot write the plot"):
        asyncrl.compare("run", plot="plot.docx")
    with pytest.raises(asyncrl.ConfigError, match="holds no run"):
        asyncrl.compare("nowhere")


def test_runs_of_format_1_compare():
    shutil.unpack_archive(ROOT / "tests/stored/format-1.zip", "old")
    groups = {Path(group["dirs"][0]).name: group for group in asyncrl.compare("old", plot="old.png")}
    assert len(groups) == 7 and groups["dqn"]["settings"]["algo.name"] == "dqn"
    assert groups["ppo"]["mean"] == json.loads(Path("old/ppo/summary.json").read_text())["return_mean"]
    assert asyncrl.compare("old/ppo", metric="eval/return_mean")[0]["mean"] == 97


@pytest.fixture(scope="module")
def long_run(tmp_path_factory):
    folder = write_run(tmp_path_factory.mktemp("long") / "run", range(1, 5001))
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"steps": 999')  # still being written
    return folder


@given(points=st.integers(10, 300), first=st.integers(-50, 5050), length=st.integers(0, 6000))
def test_a_sample_is_of_real_rows_in_order_and_spans_its_window(long_run, points, first, length):
    columns = metrics.sample(long_run, points, "steps", (100.0 * first, 100.0 * (first + length)))
    updates = columns["return_mean"]
    assert (columns["steps"] == 100 * updates).all() and (np.diff(updates) > 0).all() and len(updates) <= points + 3
    assert updates[0] <= max(first, 1) and updates[-1] >= min(first + length, 5000)
    assert np.diff(updates).max(initial=0) <= 1 + 3 * (length + 1) / points


def test_faults_are_counted_over_resumes_and_thinning_and_name_all_who_had_them():
    def fault(worker, count):
        message = f"Worker {worker} (pid {count}) raised in env.step(): lost {count} licences"
        return {"event": "fault", "who": f"worker {worker}", "action": "raised", "message": message, "count": count}

    journal = Journal(write_run("run", [], events=[fault(0, 1), fault(7, 2), fault(0, 100), fault(0, 1)]))
    (counted,) = journal.faults({"faults": [fault(0, 5)]})
    assert (counted["count"], counted["who"]) == (105, ["worker 0", "worker 7"])
