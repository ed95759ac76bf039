"""The commands that steer a live run, through its HTTP API."""

import time
from pathlib import Path

import click

from asyncrl.cli import client
from asyncrl.cli.display import text
from asyncrl.errors.frames import format_stack
from asyncrl.storage import layout

_DIR = click.argument("folder", metavar="DIR", type=click.Path(exists=True, file_okay=False, path_type=Path))
#: The run has deadlines of its own, and a slow disk may need much of this.
SAVE_TIMEOUT_S = 3600


@click.command()
@_DIR
def stacks(folder: Path) -> None:
    """Show where every process of a live run is, also one that is stuck in native code."""
    click.echo(text.printable("\n".join(map(format_stack, client.request(folder, "GET", "/stacks")["processes"]))))


@click.command()
@_DIR
def pause(folder: Path) -> None:
    """Start no new rollout or update. The envs stay alive."""
    click.echo(client.request(folder, "POST", "/pause")["state"])


@click.command()
@_DIR
def unpause(folder: Path) -> None:
    """Go on after a pause."""
    click.echo(client.request(folder, "POST", "/unpause")["state"])


@click.command()
@_DIR
def checkpoint(folder: Path) -> None:
    """Write a checkpoint now, which is never pruned, and print its path."""
    click.echo(client.request(folder, "POST", "/checkpoint", timeout_s=SAVE_TIMEOUT_S)["path"])


@click.command("set")
@_DIR
@click.argument("words", nargs=-1, required=True, metavar="KEY=VALUE...")
def change(folder: Path, words: tuple[str, ...]) -> None:
    """Change the learning rate, entropy weight, deadlines or budget of a live run.

    \b
      asyncrl set runs/first algo.lr=1e-4 total_steps=5e6
      asyncrl set runs/first workers.step_timeout_s=120
    """
    from asyncrl.config.sources import split_word

    values = {key: x if isinstance(x, int | float | None) else str(x) for key, x in map(split_word, words)}
    click.echo(" ".join(f"{key}={value}" for key, value in client.request(folder, "PATCH", "/config", values).items()))


@click.command()
@_DIR
def stop(folder: Path) -> None:
    """Checkpoint and end a live run, and wait until it has ended. Exits 1 if it could not be saved."""
    client.request(folder, "POST", "/stop")
    give_up = time.monotonic() + SAVE_TIMEOUT_S
    while layout.is_live(folder) and (folder / layout.HTTP).exists():
        if time.monotonic() > give_up:
            raise client.Unreachable(f"The run in {folder} has not ended after {SAVE_TIMEOUT_S} s.")
        time.sleep(0.05)
    status = client.read_status(folder)
    click.echo(f"{status['state']} at step {status['steps']:,}")
    if status["error"]:
        click.echo(text.printable(status["error"]["report"]), err=True)
        raise SystemExit(1)


COMMANDS = (stacks, pause, unpause, checkpoint, change, stop)
