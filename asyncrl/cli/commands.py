"""The commands. Each imports what it needs when it runs, so that the quick ones stay quick."""

import json
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from asyncrl import api
from asyncrl.cli import client, control, many
from asyncrl.cli.display import text
from asyncrl.errors import ConfigError
from asyncrl.results.status import find_runs
from asyncrl.storage import checkpoints, layout

if TYPE_CHECKING:
    from asyncrl.config.sources import Settings

_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
_BEST = click.option("--best", is_flag=True, help="Use the best checkpoint and not the latest.")
_AS_JSON = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="asyncrl", message="%(prog)s %(version)s")
def commands() -> None:
    """Train reinforcement-learning agents on environments that crash and hang.

    \b
      asyncrl run CartPole-v1 total_steps=100000 --dir runs/first
      asyncrl eval runs/first
    """


@commands.command()
@click.argument("words", nargs=-1, metavar="TARGET [KEY=VALUE]...")
@click.option("--dir", "folder", type=Path, help="The run directory. By default a new one under ./runs.")
@click.option("--resume", is_flag=True, help="Continue the run in --dir, or start it if it has no checkpoint.")
def run(words: tuple[str, ...], folder: Path | None, resume: bool) -> None:
    """Train an agent.

    TARGET is a YAML file, an env id, module:EnvId, module:callable or path/to/file.py:callable.

    \b
      asyncrl run LunarLander-v3 algo.lr=3e-4 total_steps=2e6
      asyncrl run my_env.py:MyEnv env.kwargs.size=5 workers.step_timeout_s=10
      asyncrl run --resume --dir runs/first
    """
    from asyncrl.cli.running import run_to_end

    if not resume and (not words or _is_setting(words[0])):
        raise click.UsageError("Name an env or a config file, as in: asyncrl run CartPole-v1")
    run_to_end(lambda: _settings(words), folder, resume)


@commands.command()
@click.argument("words", nargs=-1, required=True, metavar="TARGET [KEY=VALUE]...")
@click.option("--steps", type=click.IntRange(min=1), default=2000, help="Random steps to take, time allowing.")
@click.option("--in-process", is_flag=True, help="Run the env here and unsupervised, so that breakpoint() works.")
@click.option(
    "--dir", "folder", type=Path, help="Where to keep a fault for `asyncrl reproduce`. By default under ./runs."
)
@_AS_JSON
def check(words: tuple[str, ...], steps: int, in_process: bool, folder: Path | None, as_json: bool) -> None:
    """Try an env, and report its faults, spaces, speed and suggested settings.

    \b
      asyncrl check my_env.py:MyEnv env.kwargs.size=5
      asyncrl check my_env.py:MyEnv --in-process
    """
    from asyncrl.cli.check import examine, report

    found = examine(_settings(words), steps, in_process=in_process, folder=folder)
    _result(json.dumps(found) if as_json else report(found))


@commands.command()
@click.argument("folder", metavar="[DIR]", required=False, type=_FOLDER)
@_AS_JSON
def status(folder: Path | None, as_json: bool) -> None:
    """Show a run, live or ended. If DIR is no run, list the runs under it; by default under ./runs."""
    if folder is not None and (folder / layout.RECORD).is_file():
        found = client.read_status(folder)
        return _result(json.dumps(found) if as_json else text.overview(found))
    if not (folders := find_runs(folder or Path("runs"))) and folder is not None:
        raise ConfigError(f"{folder} holds no run.")
    statuses = [{**client.read_status(path), "dir": str(path)} for path in folders]
    return _result(json.dumps(statuses) if as_json else text.listing(statuses))


@commands.command()
@click.argument("folder", metavar="DIR", type=_FOLDER)
@click.argument("number", metavar="[N]", required=False, type=click.IntRange(min=1))
@click.option("--pdb", "debug", is_flag=True, help="Run the env here and unsupervised, and stop in its code.")
def reproduce(folder: Path, number: int | None, debug: bool) -> None:
    """Build the env of a run's latest fault, or of fault N, and repeat what led to it. Exits 1 if it recurs.

    \b
      asyncrl reproduce runs/first
      asyncrl reproduce runs/first 3 --pdb
    """
    from asyncrl.reproduction.handle import reproduce as repeat

    recurred, report = repeat(folder, number, debug=debug, listener=text.print_event)
    _result(report)
    sys.exit(int(recurred))


@commands.command("eval")
@click.argument("path", metavar="DIR", type=click.Path(exists=True, path_type=Path))
@click.argument("words", nargs=-1, metavar="[KEY=VALUE]...")
@click.option("--episodes", type=click.IntRange(min=1), help="How many to play. By default the run's eval.episodes.")
@click.option("--sample", is_flag=True, help="Draw actions as in training. By default the most likely is taken.")
@_BEST
@click.option("--video", type=Path, metavar="FILE", help="Record the first episode, as .mp4, .webm or .gif.")
@click.option("--against", metavar="OPPONENT", help="With several agents: play `random`, a run or file.py:callable.")
@_AS_JSON
def evaluate(
    path: Path,
    words: tuple[str, ...],
    episodes: int | None,
    sample: bool,
    best: bool,
    video: Path | None,
    against: str | None,
    as_json: bool,
) -> None:
    """Play whole episodes with a run's policy, and report the raw returns.

    \b
      asyncrl eval runs/first --episodes 50
      asyncrl eval runs/first env.kwargs.size=9 --json
    """
    settings = _settings(words)
    options = {"episodes": "--episodes N", "sample": "--sample", "best": "--best", "video": "--video FILE"}
    for key, advice in {
        **options,
        "against": "--against OPPONENT",
        "dir": "the directory first",
        "target": "env.id=TARGET",
    }.items():
        if key in settings:
            raise ConfigError(f"{key} is not a setting. Write {advice}.")
    result = api.evaluate(path, episodes=episodes, sample=sample, best=best, video=video, against=against, **settings)
    _result(json.dumps(result) if as_json else f"Step {result['steps']:,}: {text.scores(result)}")


@commands.command()
@click.argument("path", metavar="DIR", type=click.Path(exists=True, path_type=Path))
@click.argument("file", metavar="FILE.onnx", type=click.Path(dir_okay=False, path_type=Path))
@_BEST
@click.option("--agent", metavar="NAME", help="With several agents: the one whose policy to write.")
def export(path: Path, file: Path, best: bool, agent: str | None) -> None:
    """Write a run's policy as one ONNX file, which takes raw observations and gives env-ready actions.

    \b
      asyncrl export runs/first policy.onnx
    """
    api.onnx_path(file)
    from asyncrl.config.sources import from_text
    from asyncrl.policy.agents import policy_in
    from asyncrl.policy.export import export as write
    from asyncrl.policy.saved import code_in
    from asyncrl.storage.origin import relocated

    checkpoint, damaged = checkpoints.find(path, best=best)
    checkpoint, folders = relocated(checkpoint)
    notes = [f"{problem}. The previous checkpoint is used." for problem in damaged.values()]
    notes += [
        f"Importing {name}, as the checkpoint's settings say." for name in code_in(from_text(checkpoint.meta["config"]))
    ]
    for note in notes:
        click.echo(text.printable(note), err=True)
    sys.path += [str(Path.cwd()), *folders]
    names = write(policy_in(checkpoint, agent, trust_code=True), file)
    _result(f"{file}: {', '.join(names['inputs'])} -> {', '.join(names['outputs'])}")


for _command in (*control.COMMANDS, *many.COMMANDS):
    commands.add_command(_command)


def _is_setting(word: str) -> bool:
    return re.match(r"[\w.]*=", word) is not None and not Path(word).is_file()


def _settings(words: tuple[str, ...]) -> Settings:
    from asyncrl.config.sources import from_target, from_words, merge

    if not words or _is_setting(words[0]):
        return from_words(words)
    return merge(from_target(words[0]), from_words(words[1:]))


def _result(output: str) -> None:
    click.echo(text.printable(output))
