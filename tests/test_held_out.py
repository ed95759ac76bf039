"""Evaluation on an env of its own, with episodes side by side."""

import asyncio
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import asyncrl
from asyncrl.config.evaluation import evaluation_config
from asyncrl.config.sources import from_file, from_text
from asyncrl.config.stored import to_yaml
from asyncrl.config.validate import validate
from asyncrl.errors import Fault
from asyncrl.evaluation.job import Job
from asyncrl.storage import checkpoints
from tests.harness import QUICK, ROOT, env

LOTTERY = env("Lottery", "steering")
SECRET = "hunter2-hunter2"


def test_a_held_out_env_is_played_side_by_side_on_the_same_seeds(cli):
    # A step waits for company, so the evaluation ends only if two envs play at once. The third has no licence.
    kwargs = f"{{prize: 10, company: 2, most_index: 3, password: {SECRET}}}"
    words = (f"eval={{every_steps: 64, episodes: 8, env: {{count: 3, kwargs: {kwargs}}}}}", "seed=1")
    run = cli.run(
        LOTTERY, *QUICK, *words, "total_steps=32", "log={info_keys: [paid.prize, prize], info_sums: [paid.prize]}"
    )
    found = run.summary["evaluation"]
    assert found["failed"] == 0 and len(set(found["returns"])) == 8 and run.summary["return_mean"] < 1
    wins = sum(value > 10.5 for value in found["returns"]) / 8
    assert (found["info"], found["info_sum"]) == ({"paid.prize": 10, "is_success": wins}, {"paid.prize": 10})
    assert f"Success rate {wins:.0%}" in run.stderr and "no licence for <secret>" in run.stderr
    told = [each["report"] for each in run.events("warning") if each["who"] == "the evaluation env"]
    assert "Last steps have had is_success, paid.prize." in told[0]
    built = sorted(path.name for path in cli.folder.glob("built-*"))
    assert built == ["built-0-for-0", "built-1-for-0", "built-2-for-10", "built-3-for-10"]
    holders = [path for path in run.dir.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]
    assert all(path.stat().st_mode & 0o077 == 0 and path.suffix != ".ckpt" for path in holders)

    # Alone and with crashes, it plays the same episodes. A key that is given now wins over the stored `eval.env`.
    again = cli.json("eval", "run", "eval.env.count=1", "env.kwargs={prize: 20, flaky: true, fatal: 0.2}")
    survivors = [value + 10 for value in found["returns"] if value >= 10.2]
    assert again["returns"] == pytest.approx(survivors) and again["failed"] == 8 - len(survivors) > 0
    assert list(cli.folder.glob("seen-*"))


@pytest.mark.parametrize(
    ("change", "expected"),
    [("size: 2", "observation is Box(2,)"), pytest.param("prise: 2", "Did you mean prize", marks=pytest.mark.slow)],
)
def test_a_mistake_in_the_evaluation_env_is_refused_before_training(cli, change, expected):
    run = cli.run(LOTTERY, *QUICK, f"eval={{every_steps: 1000000, env: {{kwargs: {{{change}}}}}}}", code=2)
    assert "eval.env cannot be used" in run.stderr and expected in run.stderr and not run.dir.exists()


async def test_training_waits_for_an_evaluation_env_that_is_slow_to_build_and_says_so(tmp_path):
    evaluation = {"every_steps": 1000, "env": {"id": env("late_lottery", "steering"), "kwargs": {"size": 2}}}
    async with asyncrl.start(LOTTERY, env={"count": 1}, eval=evaluation) as run:
        while not run.status()["waiting_for"].startswith("the evaluation env"):
            await asyncio.sleep(0.05)
        (tmp_path / "go").touch()
        with pytest.raises(asyncrl.ConfigError, match=r"eval\.env cannot be used"):
            await run.wait()


@pytest.mark.slow
def test_the_best_starts_anew_when_the_evaluation_env_is_another_and_training_outlives_it(cli):
    file = Path(shutil.copy(ROOT / "tests/steering.py", "held_out.py"))
    words = ("eval={every_steps: 1000, episodes: 2, env: {id: 'held_out.py:Lottery', kwargs: {prize: 10}}}",)
    cli.run(LOTTERY, *QUICK, *words, "total_steps=32")
    run = cli.run("--resume", "total_steps=64", "eval.env.count=2")
    assert not list(run.dir.glob("checkpoints/best-before-*"))
    file.write_text(file.read_text().replace("self.prize + draw", "draw"))
    run = cli.run("--resume", "total_steps=96")
    assert "held_out.py has changed" in run.stderr and "earned the returns" not in run.stderr
    assert checkpoints.find(run.dir, best=True)[0].meta["evaluation"]["return_mean"] < 1
    run = cli.run("--resume", "total_steps=128", "eval.env.kwargs.most_index=0", "workers.restart_backoff_s=0")
    assert (run.summary["state"], run.summary["evaluation"]["failed"]) == ("finished", 2)
    assert len(list(run.dir.glob("checkpoints/best-before-*"))) == 2


def test_only_the_given_keys_are_laid_over_also_after_storing(tmp_path, monkeypatch):
    monkeypatch.setenv("SPLIT", "test")
    (tmp_path / "project").mkdir()
    (file := tmp_path / "project/config.yaml").write_text(
        "env: {id: a.py:A, kwargs: {data: {split: train, size: 3}}, wrappers: ['w:W'], max_episode_steps: 5}\n"
        "eval: {env: {kwargs: {data: {split: '${env:SPLIT}'}}, wrappers: [b.py:B], max_episode_steps: null}}\n"
    )
    config = validate(from_file(file))
    for each in (config, validate(from_text(to_yaml(config))), asyncrl.Config(**config.model_dump())):
        own = evaluation_config(each).env
        assert (own.id, own.kwargs) == (f"{file.parent / 'a.py'}:A", {"data": {"split": "test", "size": 3}})
        assert [wrapper.id for wrapper in own.wrappers] == [f"{file.parent / 'b.py'}:B"]
        assert own.max_episode_steps is None
    assert "${env:SPLIT}" in to_yaml(config)
    assert evaluation_config(asyncrl.Config(env="x", eval={"env": {"count": 4}})) is None


@given(st.integers(1, 6), st.integers(1, 3), st.randoms(use_true_random=False), st.floats(0, 1))
def test_every_episode_ends_up_finished_or_failed_exactly_once(count, players, random, luck):
    job, in_hand, fault = Job(None, count, players), {}, Fault("crash", "died")
    while not job.done:
        player = random.choice([each for each in range(players) if each in in_hand or job.has_work_for(each)])
        lucky = random.random() < luck
        if player not in in_hand and lucky:
            in_hand[player] = job.take(player)
        elif player not in in_hand:
            job.note_false_start(player, fault)
        elif lucky:
            job.finished[in_hand.pop(player)] = None
        else:
            job.note_cut(in_hand.pop(player), fault)
    assert sorted([*job.finished, *job.failed]) == list(range(count)) and not in_hand
