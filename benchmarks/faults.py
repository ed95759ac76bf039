"""What faults cost, with default settings, for each kind of env.

python -m benchmarks.faults speed scores steps outage
python -m benchmarks.faults scores --set workers.inference=central
python -m benchmarks.faults steps --cluster
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from statistics import median

from benchmarks.speed import steady_speed
from tests.harness import ROOT, Cli, env, read_lines
from tests.unlucky import KINDS

CARTPOLE = "env.kwargs.game=CartPole-v1"


@contextlib.contextmanager
def scratch() -> Iterator[Cli]:
    with tempfile.TemporaryDirectory() as folder, Cli(Path(folder)) as cli:
        yield cli


def speed(kind: str, words: list[str], prefix: tuple[str, ...]) -> None:
    """CartPole with a raise in every 500 steps, against none, in turn."""
    for envs in (16, 1024):
        settings = (*KINDS[kind], CARTPOLE, f"env.count={envs}", "learner.compile=false", *words)
        turns = [[steady_speed((*settings, f"env.kwargs.one_in={n}"), 3, prefix) for n in (0, 500)] for _ in range(3)]
        healthy, faulty = map(median, zip(*turns, strict=True))
        share = median(with_faults / without for without, with_faults in turns)
        print(f"{kind}, {envs} envs: {healthy:,.0f} steps/s, and {faulty:,.0f} with faults: {share:.0%}", flush=True)


def scores(kind: str, words: list[str], prefix: tuple[str, ...]) -> None:
    """CartPole trained under faults, and evaluated without them."""
    for how, one_in in (("raise", 500), ("segfault", 5000)):
        for envs, steps in ((16, 100_000), (1024, 1_000_000)):
            faults = f"env.kwargs={{one_in: {one_in}, how: {how}}}"
            with scratch() as cli:
                settings = (CARTPOLE, faults, f"env.count={envs}", f"total_steps={steps}", "seed=1", *words)
                summary = cli.start(*KINDS[kind], *settings, prefix=prefix).end(timeout_s=1800).summary
                score = cli.json("eval", "run", "env.kwargs.one_in=0")["return_mean"]
            print(
                f"{kind}, {envs} envs, {how}: {score:.0f} after {summary['elapsed_s']:.0f} s and "
                f"{summary['restarts']} faults, with {len(summary['workers'])} workers at the end",
                flush=True,
            )


def steps(kind: str, words: list[str], prefix: tuple[str, ...]) -> None:
    """The share of completed steps that reach an auditing learner, at 5 ms a step and a fault in every 400."""
    for how in ("raise", "segfault"):
        with scratch() as cli:
            tally = cli.folder / "tally"
            faults = f"env.kwargs={{one_in: 400, how: {how}, delay_s: 0.005, tally: {tally}}}"
            settings = (faults, f"algo.name={env('Audited', 'algorithms')}", "total_steps=30720", *words)
            run = cli.start(*KINDS[kind], *settings, prefix=prefix).end(timeout_s=1800)
            share = run.metrics[-1]["audited"] / tally.stat().st_size
            print(f"{kind}, {how}: {share:.1%} of the steps, through {run.summary['restarts']} faults", flush=True)


def outage(seconds: float, words: list[str]) -> None:
    """Stop the trading example's PostgreSQL, and see how long training stands still."""
    from tests.examples.postgres import Postgres

    with Postgres() as database, scratch() as cli:
        database.create()
        variables = {**os.environ, "PRICES_DSN": database.dsn()}
        subprocess.run([sys.executable, ROOT / "examples/trading/fill.py"], env=variables, check=True)
        run = cli.start(ROOT / "examples/trading/config.yaml", "total_steps=1e9", *words, env=variables)
        run.training()
        database.stop()
        time.sleep(seconds)
        print(cli("status", "run").stdout)
        database.start()
        run.training()
        times = [row["time"] for row in run.stop().metrics]
        gap_s = max(after - before for before, after in pairwise(times))
        events, lines = len(read_lines(run.dir / "events.jsonl")), len(run.stderr.splitlines())
        print(f"An outage of {seconds:g} s cost {gap_s:.1f} s, {events} events and {lines} lines of output.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measures", nargs="+", choices=["speed", "scores", "steps", "outage"])
    parser.add_argument("--kinds", nargs="+", default=list(KINDS), choices=list(KINDS))
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="further settings")
    parser.add_argument("--cluster", action="store_true", help="on two Ray nodes in a private network; needs root")
    parser.add_argument("--outage-s", type=float, default=120)
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        words, prefix = options.set, ()
        if options.cluster:
            from tests.ray_cluster import ADDRESS, Cluster

            cluster = stack.enter_context(Cluster())
            cluster.keep_nodes(2)
            words, prefix = [*words, f"cluster.address={ADDRESS}"], cluster.prefix
        for measure in options.measures:
            if measure == "outage":
                outage(options.outage_s, options.set)
                continue
            for kind in options.kinds:
                {"speed": speed, "scores": scores, "steps": steps}[measure](kind, words, prefix)


if __name__ == "__main__":
    main()
