"""Grids and searches, and what a run records of how it was started."""

import json
import os
import signal
import statistics
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import asyncrl
from asyncrl.context import Share
from asyncrl.results.status import stored_status
from asyncrl.storage import layout
from asyncrl.storage.invocation import without_secrets
from asyncrl.sweeps import sharing
from asyncrl.sweeps.manifest import Manifest
from asyncrl.sweeps.space import Range, Space
from tests.harness import QUICK, ROOT, TAG, env, eventually, need, read_lines, tagged

PAYING = env("Paying", "swept")
POLE = {"env": {"id": "CartPole-v1"}}
linux = pytest.mark.skipif(sys.platform != "linux", reason="the env's licence is an abstract socket")


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("1e-3,3e-4", [1e-3, 3e-4]),
        ("[64,64],[8]", [[64, 64], [8]]),
        ("{a: 1, b: [2,3]},null", [{"a": 1, "b": [2, 3]}, None]),
        ("""'a,b',"c,\\"d",it's,e""", ["a,b", 'c,"d', "it's", "e"]),
        ("loguniform(1e-4, 1e-2)", Range(1e-4, 1e-2, log=True, whole=False)),
        ("int(1,8)", Range(1, 8, log=False, whole=True)),
    ],
)
def test_commas_split_only_outside_brackets_and_quotes(text, values):
    assert Space.from_words(POLE, [f"env.kwargs.x={text}", "model.hidden=[4,4]"]).axes == {"env.kwargs.x": values}


@pytest.mark.parametrize(
    ("values", "options", "reason"),
    [
        ({"algo.rl": [1, 2]}, {}, "Did you mean algo.lr"),
        ({"algo.lr": [1, -2]}, {}, "algo.lr"),
        ({"algo.lr": 1}, {}, "needs a list"),
        ({"algo.lr": "uniform(0,1)"}, {}, "--trials"),
        ({"algo.lr": "loguniform(0,1)"}, {"trials": 2}, "two positive numbers"),
        ({"seed": [1, 2]}, {"metric": "eval/return_mean"}, "Set eval.every_steps"),
        ({"seed": [1, 1]}, {}, "cannot be told apart"),
        ({"env.kwargs.token": ["first-one", "second-one"]}, {}, "cannot be told apart"),
        ({"seed": [1, 2]}, {"parallel": 2, "http": {"port": 8000}}, "cannot share an http.port"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(values, options, reason):
    with pytest.raises(asyncrl.ConfigError, match=reason):
        asyncrl.sweep("CartPole-v1", values, dir="sweep", **options)
    assert not Path("sweep").exists()


@given(cores=st.integers(1, 200), envs=st.integers(1, 64), workers=st.integers(0, 64), jobs=st.integers(1, 50))
def test_shares_fit_the_cores_and_their_indices_never_meet(cores, envs, workers, jobs):
    fixed = ["eval.every_steps=10", f"workers.count={min(workers, envs) or 'auto'}"]
    space = Space.from_words(POLE, [f"env.count={envs},{envs + 3}", *fixed])
    shares = sharing.shares([space.config(point) for point in space.grid()], cores, None, jobs)
    assert 1 <= len(shares) <= jobs and sum(share.cores for share in shares) <= cores
    assert len(shares) == 1 or shares[0].cores >= max(2, min(workers, envs))
    assert shares == [Share(shares[0].cores, place * (envs + 4)) for place in range(len(shares))]


def test_a_grid_may_gain_values_but_another_sweep_is_refused():
    def folders(*words):
        space = Space.from_words(POLE, words)
        manifest = Manifest(Path("sweep"), space, None, 32)
        found = [manifest.folder_of(point).name for point in space.grid()]
        manifest.save()
        assert layout.spare_env_index(Path("sweep", found[0]), 16) == 32
        with pytest.raises(asyncrl.ConfigError, match="in use by a live sweep"):
            Manifest(Path("sweep"), space, None, 32)
        manifest.close()
        return found

    folders("algo.lr=1", "seed=1,2", "total_steps=5")  # nothing is trained, so it may still be corrected
    assert folders("algo.lr=1", "seed=1,2") == ["seed=1", "seed=2"]
    Path("sweep/seed=1").mkdir()
    Path("sweep/seed=1/metrics.jsonl").touch()
    assert folders("algo.lr=1,2", "seed=2,3") == ["seed=2", "lr=2_seed=2", "lr=1_seed=3", "lr=2_seed=3"]
    with pytest.raises(asyncrl.ConfigError, match="total_steps was not set and is now 5"):
        folders("algo.lr=1,2", "seed=1,2", "total_steps=5")


@linux
@pytest.mark.slow
def test_a_grid_that_is_interrupted_and_killed_ends_with_the_right_table(cli):
    words = ["env.kwargs.pay=1,5", "seed=1,2,3", *QUICK, "total_steps=640", "env.kwargs.delay_s=0.002"]
    words += ["workers.count=1", "env.kwargs.password=hunter22", "--parallel", "2", "--dir", "sweep"]

    def summaries():
        found = {path: path.read_text() for path in Path("sweep").glob("*/summary.json")}
        return {path: text for path, text in found.items() if json.loads(text)["state"] == "finished"}

    def cut_short(number, when):
        process = subprocess.Popen([sys.executable, "-m", "asyncrl", "sweep", PAYING, *words])
        cli.callback(process.kill)
        eventually(when, timeout_s=90)
        process.send_signal(number)
        code = process.wait(60)
        eventually(lambda: not tagged(os.environ[TAG]), timeout_s=10)
        return code

    assert cut_short(signal.SIGINT, lambda: Path("index-0").exists() and Path("index-2").exists()) == 130
    assert [run["state"] for run in cli.json("status", "sweep")] == ["stopped"] * 2
    cut_short(signal.SIGKILL, lambda: len(summaries()) >= 2 and len([*Path("sweep").glob("*/run.json")]) > 2)
    before = summaries()
    assert len(before) < 6

    table = cli("sweep", PAYING, *words).stdout
    assert before.items() <= summaries().items() and len(summaries()) == 6
    assert sorted(path.name for path in Path().glob("index-*")) == [f"index-{index}" for index in range(4)]
    for line, pay in zip(table.splitlines()[1:3], (5, 1), strict=True):
        runs = [json.loads(text) for path, text in summaries().items() if f"pay={pay}" in path.parent.name]
        assert [(run["steps"], run["restarts"]) for run in runs] == [(640, 0)] * 3
        returns, cells = [run["return_mean"] for run in runs], line.split()
        mean, margin = statistics.mean(returns), 4.303 * statistics.stdev(returns) / 3**0.5
        assert cells[:3] == [str(pay), "3", "640"] and pay < mean < pay + 0.1
        assert [float(cells[i]) for i in (3, 4, 6)] == pytest.approx([mean, mean - margin, mean + margin], abs=1e-3)
    assert Path("sweep/comparison.png").read_bytes().startswith(b"\x89PNG")
    leaks = [path.name for path in Path("sweep").rglob("*") if path.is_file() and b"hunter22" in path.read_bytes()]
    assert leaks == ["config.yaml"] * 6
    best = cli.run("sweep/best.yaml", "env.kwargs.password=hunter22", "total_steps=64").summary
    assert 5 < best["return_mean"] < 5.1


@linux
def test_a_failed_run_is_reported_and_the_rest_go_on_and_record_their_origin(monkeypatch):
    need(program="git")
    Path("paying.py").write_text((ROOT / "tests/swept.py").read_text())
    for command in ("init -q", "add paying.py", "-c user.name=a -c user.email=a@example.com commit -qm First"):
        subprocess.run(["git", *command.split()], check=True)
    monkeypatch.setattr(sys, "argv", ["tune.py", "--api-key", "hunter22"])
    settings = {"env.count": 1, "total_steps": 32, "algo": {"rollout_steps": 16}}
    with pytest.warns(UserWarning, match="(?s)pay=-1 failed.*takes no debts"):
        groups = asyncrl.sweep("paying.py:Paying", {"env.kwargs.pay": [-1, 2]}, dir="sweep", parallel=2, **settings)
    assert [(group["settings"]["env.kwargs.pay"], group["runs"]) for group in groups] == [(2, 1), (-1, 0)]
    assert "pay: 2" in Path("sweep/best.yaml").read_text() and Path("index-1").exists()

    (started,) = json.loads(Path("sweep/pay=2/run.json").read_text())["provenance"]
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()
    assert started["git"] == {"commit": commit, "dirty": False, "root": str(Path.cwd())}
    assert started["command"] == "python tune.py --api-key '<secret>'"
    assert started["versions"].keys() >= {"python", "asyncrl", "torch", "gymnasium", "numpy"}

    Path("paying.py").write_text(Path("paying.py").read_text().replace("self.pay + ", "10 * self.pay + "))
    asyncrl.train("paying.py:Paying", dir="edited", **settings, **{"env.kwargs.pay": 2})
    assert [group["notes"] for group in asyncrl.compare("sweep/pay=2", "edited")] == [
        ["the env's or the model's code differs"]
    ]


@pytest.mark.parametrize(
    ("word", "stored"),
    [
        ("env.kwargs.token=abc,def", "env.kwargs.token=<secret>"),
        ("env.kwargs={password: a},{password: b}", "env.kwargs=<secret>"),
        ("env.kwargs.dsn=pg://me:a@x/db,pg://me:b@y/db", "env.kwargs.dsn=pg://me:<secret>@x/db,pg://me:<secret>@y/db"),
        ("https://me:pw@host/?a=b", "https://me:<secret>@host/?a=b"),
        ("env.kwargs.token=${env:TOKEN}", "env.kwargs.token=${env:TOKEN}"),
        ("algo={lr: 1}", "algo={lr: 1}"),
    ],
)
def test_a_stored_command_holds_no_secret(word, stored):
    assert without_secrets([word]) == [stored]


def test_a_search_is_rebuilt_from_its_record_and_repeats_no_settings():
    need("optuna")
    from asyncrl.sweeps.search import Search

    space, record = Space.from_words(POLE, ["model.hidden=[1],[2],[3],[4]", "seed=1,2"]), []
    search = Search(space, record, 9, minimize=False)
    for trial in (search.next(), search.next()):
        assert not trial.falls_behind(0, 5, 10.0)
        trial.conclude("complete", [10.0, 12.0])
    cut = search.next()
    search = Search(space, record := json.loads(json.dumps(record)), 9, minimize=False)
    again, last = search.next(), search.next()
    assert again.points == cut.points and [point["seed"] for point in again.points] == [1, 2]
    assert again.falls_behind(0, 5, 9.0) and not last.falls_behind(0, 5, 11.0)
    assert search.next() is None and len({trial["params"]["model.hidden"] for trial in record}) == 4


@linux
@pytest.mark.slow
def test_a_search_prunes_poor_trials_and_goes_on_with_more(cli):
    need("optuna")
    words = [PAYING, "env.kwargs.pay=uniform(1,100)", *QUICK, "total_steps=640", "env.kwargs.delay_s=0.002"]
    words += ["workers.count=1", "--parallel", "1", "--dir", "search"]
    cli("sweep", *words, "--trials", "3")
    done = cli("sweep", *words, "--trials", "4")
    trials = json.loads(Path("search/sweep.json").read_text())["trials"]
    pays = [trial["params"]["env.kwargs.pay"] for trial in trials]
    for number in (2, 3):
        rivals = [pay for pay, trial in zip(pays[:number], trials, strict=False) if trial["state"] == "complete"]
        poor = pays[number] < statistics.median(rivals)
        steps = read_lines(Path(f"search/trial-{number:03}/metrics.jsonl"))[-1]["steps"]
        assert (trials[number]["state"], steps < 640) == ("pruned" if poor else "complete", poor)
    assert "unfinished: pruned" in done.stdout and "Trial 2" not in done.stderr
    assert f"pay: {max(pays)}" in Path("search/best.yaml").read_text()


@pytest.mark.parametrize(("last", "state"), [(layout.SUMMARY, "finished"), (layout.STATUS, "failed")])
def test_a_killed_run_is_finished_if_it_wrote_its_summary_last(tmp_path, last, state):
    for name, written in ((layout.STATUS, "stopping"), (layout.SUMMARY, "finished")):
        (tmp_path / name).write_text(json.dumps({"state": written, "steps": 8, "workers": [], "learner": {}}))
        os.utime(tmp_path / name, (1e9, 1e9 + (name == last)))
    assert stored_status(tmp_path)["state"] == state
