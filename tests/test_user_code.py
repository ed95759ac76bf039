"""A run uses the code that its user would expect, and one version of it."""

import shutil
import subprocess
import sys

import pytest

import asyncrl
from asyncrl.config.sources import from_keywords
from asyncrl.config.stored import to_plain, to_yaml
from asyncrl.config.validate import validate
from asyncrl.context import Context
from asyncrl.storage import provenance
from tests.harness import QUICK, Cli

pytestmark = pytest.mark.xdist_group("user code")

GAME = """
import gymnasium
{imports}
class Game(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Discrete(1), gymnasium.spaces.Discrete(2)
    def reset(self, *, seed=None, options=None):
        return 0, {{}}
    def step(self, action):
        return 0, {bonus} + rules.PAY, True, False, {{}}
"""


def write_game(folder, pay, bonus=0, imports="import rules"):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "game.py").write_text(GAME.format(imports=imports, bonus=bonus))
    (folder / "rules.py").write_text(f"PAY = {pay}")


@pytest.mark.slow
@pytest.mark.parametrize("target", ["game.py:Game", "game:Game"])
def test_a_copied_or_moved_project_runs_its_own_code_from_any_folder(cli, target):
    write_game(cli.folder / "first", pay=1)
    with Cli(cli.folder / "first") as there:
        there.run(target, *QUICK, "total_steps=32", dir="runs/a")
    shutil.copytree(cli.folder / "first", cli.folder / "copy")
    write_game(cli.folder / "copy", pay=20)
    run = cli.run("--resume", "total_steps=64", dir="copy/runs/a")
    assert run.summary["return_mean"] == 20 and f"{cli.folder}/copy/rules.py has changed" in run.stderr

    (cli.folder / "first").rename(cli.folder / "moved")
    assert asyncrl.evaluate("moved/runs/a", episodes=1)["returns"] == [1]


def test_replacements_run_the_version_that_the_run_began_with(cli):
    write_game(cli.folder, pay=1)
    run = cli.start("game.py:Game", *QUICK, "workers.count=1", "eval={every_steps: 64, episodes: 1}")
    run.event("evaluation")
    status = run.training()
    write_game(cli.folder, pay=20, bonus=300)
    (cli.folder / "rules.py").unlink()
    for child in (status["workers"][0], status["evaluator"]):
        run.kill(child["pid"])
    run.until(lambda status: status["restarts"] == 2)
    run.training()
    run.event("evaluation", after=len(run.events("evaluation")) + 1)
    assert "keeps the version it began with" in run.event("code_changed")["message"]
    assert {row["return_mean"] for row in (*run.stop().metrics, *run.events("evaluation"))} == {1}


@pytest.mark.parametrize("package", [False, True])
def test_a_file_may_import_relatively(cli, package):
    write_game(cli.folder / "my-project/sim", pay=1, imports="from . import rules\nfrom ..shared import x")
    (cli.folder / "my-project/shared.py").write_text("x = 1")
    if package:
        (cli.folder / "my-project/__init__.py").touch()
        (cli.folder / "my-project/sim/__init__.py").write_text("from .game import Game")
    cli("check", "my-project/sim/game.py:Game", "--steps", 5)


def test_only_what_the_env_is_made_of_makes_it_another(tmp_path, monkeypatch):
    def begin(password="first", **env):
        kwargs = {"split": "train", "level": "${env:LEVEL}", "dsn": f"db://me:{password}@host", "data": "rules.py"}
        config = validate(from_keywords({"env": {"id": f"{tmp_path}/game.py:Game", "kwargs": kwargs, **env}}))
        return Context.create(config, 0)

    def is_other(**changes):
        return provenance.is_other_env(meta, now := begin(**changes), to_plain(now.config))

    write_game(tmp_path, pay=1)
    monkeypatch.setenv("LEVEL", "1")
    first = begin()
    meta = {"config": to_yaml(first.config), "code": provenance.code_of(first), "origin": {"cwd": first.cwd}}
    (tmp_path / "train.py").write_text("steps = 5")
    write_game(tmp_path, pay="1  # a comment")
    assert not is_other(password="second", count=3) and is_other(max_episode_steps=5)
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("LEVEL", "2")
        elsewhere.chdir(tmp_path.parent)
        assert is_other()
        assert [note.split()[0] for note in provenance.stranded_paths(meta, begin())] == ["env.kwargs.data"]
    write_game(tmp_path, pay=2)
    assert is_other()


def test_a_lambda_is_known_again_in_another_process_unless_it_has_changed(tmp_path):
    def fingerprint(size, heading=""):
        script = f"{heading}class Maze:\n    walls = {{'a', 'b'}}\n    def step(self): return 1\nsize = {size}\n"
        script += "from asyncrl.usercode.fingerprint import fingerprint\nprint(fingerprint(lambda: Maze(size)))"
        return subprocess.check_output([sys.executable, "-c", script], text=True)

    assert fingerprint(5) == fingerprint(5, "# a comment\n") != fingerprint(9)
