"""Kill a whole run at random moments, and check each time that `--resume` continues it.

python -m benchmarks.kills --kills 100
"""

import argparse
import contextlib
import os
import random
import tempfile
import time
import uuid
from pathlib import Path

import psutil

from asyncrl.storage import checkpoints
from tests.faults.common import FAULTY
from tests.harness import TAG, Cli, eventually, tagged

BATCH = 32
#: A checkpoint as often as can be, so that many kills land inside one.
SETTINGS = (*FAULTY, "workers.count=1", "checkpoint.every_s=0.01", "env.kwargs.delay_s=0", "model.hidden=[256,256]")


def saved_steps(folder: Path) -> int:
    checkpoint, damaged = checkpoints.newest(folder / checkpoints.FOLDER)
    assert not damaged, damaged
    return checkpoint.meta["progress"]["steps"] if checkpoint else 0


def main(kills: int, seed: int) -> None:
    draws, slowest_s, in_training = random.Random(seed), 0.0, 0
    os.environ[TAG] = tag = uuid.uuid4().hex
    with tempfile.TemporaryDirectory() as folder, Cli(Path(folder)) as cli:
        for _ in range(kills):
            run = cli.start(*SETTINGS, "--resume")
            before, starts = saved_steps(run.dir), len(run.events("started"))
            if draws.random() < 0.7:  # else the kill lands somewhere in start-up
                assert run.event("started", after=starts)["steps"] == before
                in_training += 1
            time.sleep(draws.uniform(0, 1.2))
            assert run.process.poll() is None, run.stderr
            # Half of the time the children die with it, as in a power cut; else the janitor has to end them.
            for process in tagged(tag) if draws.random() < 0.5 else ():
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            run.process.kill()
            killed = time.monotonic()
            eventually(lambda: not tagged(tag), timeout_s=5)
            slowest_s = max(slowest_s, time.monotonic() - killed)
            assert saved_steps(run.dir) >= before
        total = saved_steps(run.dir) + BATCH
        run = cli.run(*SETTINGS, "--resume", f"total_steps={total}")
        assert [row["steps"] for row in run.metrics] == list(range(BATCH, total + 1, BATCH)), "a gap in the metrics"
    print(f"{kills} kills, {in_training} of them during training; every resume continued, to step {total:,}")
    print(f"All processes were gone within {slowest_s:.2f} s of a kill.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1)
    main(**vars(parser.parse_args()))
