"""Runs of the faulty env, from a folder whose name is hard on escapes and code pages."""

import shutil
from pathlib import Path

from tests.faults.common import CENTRAL
from tests.faulty import order


def faulty_run(folder):
    """The words of the command."""
    source = folder / "users" / "new café 環境" / "misbehaving.py"
    source.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(Path(__file__).with_name("envs.py"), source)
    return (f"{source}:Faulty", *CENTRAL[1:])


def obey(run, text, env=0):
    order(run.dir.parent, text, env)
    run.wait_for(lambda: not (run.dir.parent / f"order-{env}").exists())


def start_simulators(run):
    """Returns the port that one of them holds, and their pids."""
    (listing := run.dir.parent / "simulators").unlink(missing_ok=True)
    obey(run, "step simulators")
    run.wait_for(listing.exists)
    port, *pids = map(int, listing.read_text().split())
    return port, pids


def source_line(where):
    path, _, line = where.rpartition(":")
    return Path(path).read_text("utf-8").splitlines()[int(line) - 1]
