"""The commands for many runs."""

import json
from pathlib import Path

import click

from asyncrl import api
from asyncrl.cli.display.text import printable

_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
_METRIC = click.option(
    "--metric", default="return_mean", metavar="NAME", help="What to rank by: a name in metrics.jsonl, or eval/NAME."
)
_MINIMIZE = click.option("--minimize", is_flag=True, help="Lower values of the metric are better.")


@click.command()
@click.argument("target")
@click.argument("words", nargs=-1, metavar="[KEY=A,B,C]...")
@click.option("--dir", "folder", type=Path, required=True, help="Each run gets a folder in it.")
@click.option("--trials", type=click.IntRange(min=1), help="Search with this many trials, in place of a grid.")
@click.option("--parallel", type=click.IntRange(min=1), help="Runs at a time. By default one for every two cores.")
@_METRIC
@_MINIMIZE
def sweep(
    target: str,
    words: tuple[str, ...],
    folder: Path,
    trials: int | None,
    parallel: int | None,
    metric: str,
    minimize: bool,
) -> None:
    """Train with every combination of some settings, or search among them. The same command again continues.

    \b
      asyncrl sweep CartPole-v1 algo.lr=3e-4,1e-3 seed=1,2,3 total_steps=1e5 --dir runs/lr
      asyncrl sweep CartPole-v1 'algo.lr=loguniform(1e-4,1e-2)' --trials 20 --dir runs/search
    """
    from asyncrl.cli.display.sweep import ending
    from asyncrl.cli.running import until_signalled
    from asyncrl.config.sources import from_target
    from asyncrl.sweeps.space import Space
    from asyncrl.sweeps.sweep import Plan

    if "=" in target and not Path(target).is_file():
        raise click.UsageError("Name an env or a config file first, as in: asyncrl sweep CartPole-v1 seed=1,2,3")
    plan = Plan(
        Space.from_words(from_target(target), words), folder.expanduser().absolute(), trials, parallel, metric, minimize
    )

    async def whole_sweep() -> int:
        ended, scores = await api.run_sweep(plan, progress=True, standalone=True)
        click.echo(printable(ending(ended, scores)))
        return 1 if ended.failures else 0

    until_signalled(whole_sweep)


@click.command()
@click.argument("folders", nargs=-1, required=True, metavar="DIR...", type=_FOLDER)
@_METRIC
@_MINIMIZE
@click.option("--plot", type=Path, metavar="FILE", help="Draw the curves, as .png, .pdf or .svg.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def compare(folders: tuple[Path, ...], metric: str, minimize: bool, plot: Path | None, as_json: bool) -> None:
    """Group the runs under each DIR by their settings, and give the mean and interval over each group's seeds.

    \b
      asyncrl compare runs/lr --plot lr.pdf
      asyncrl compare runs/a runs/b --metric eval/return_mean
    """
    from asyncrl.cli.display.sweep import table
    from asyncrl.results import comparison

    scores = comparison.compare(folders, metric, minimize=minimize, plot=plot)
    click.echo(json.dumps([score.to_json() for score in scores]) if as_json else printable(table(scores, metric)))


@click.command()
@click.argument("folder", metavar="[DIR]", default="runs", type=_FOLDER)
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="By default a free one.")
@click.option("--host", default="127.0.0.1", help="The address to listen on. By default this machine only.")
def board(folder: Path, port: int, host: str) -> None:
    """Serve the dashboard for every run under DIR, live or ended, and print its address. DIR is ./runs by default."""
    from asyncrl.cli.board import serve
    from asyncrl.cli.running import until_signalled

    if not host:
        raise click.UsageError("--host needs an address.")
    until_signalled(lambda: serve(folder, host, port))


COMMANDS = (sweep, compare, board)
