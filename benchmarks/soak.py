"""One run under seeded random faults: it must keep learning, on true data, without growing.

python -m benchmarks.soak --faults 1000
"""

import argparse
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import fmean

import psutil

from tests.faults.common import FAULTY
from tests.faulty import order
from tests.harness import Cli, Live, alive

WORKERS = 6
#: How often each fault is drawn. Those of the learner are rarer, because each loses a few updates.
WEIGHTS = {
    "step raise": 16,
    "reset raise": 8,
    "step segfault": 8,
    "worker kill": 16,
    "step sleep": 6,
    "step native": 6,
    "worker stop": 4,
    "step nan": 14,
    "step inf-reward": 8,
    "learner nan": 6,
    "learner kill": 3,
    "learner hang": 1,
    "inference kill": 2,
}
SETTINGS = (
    f"env.count={2 * WORKERS} workers.count={WORKERS} workers.inference=central env.kwargs.delay_s=0.0005 "
    "workers.step_timeout_s=1.5 learner.timeout_s=3 learner.max_restarts=1e6 "
    "checkpoint.every_s=0.5 total_steps=1e9"
)


def inject(run: Live, fault: str, worker: int, status: dict) -> None:
    target, how = fault.split()
    if target in ("step", "reset"):
        order(run.dir.parent, fault, env=2 * worker)
    elif target == "learner" and how != "kill":
        (run.dir.parent / f"learner-{how}").touch()
    else:
        child = status["workers"][worker] if target == "worker" else status[target]
        run.kill(child["pid"], signal.SIGKILL if how == "kill" else signal.SIGSTOP)


def soak(run: Live, faults: int, seed: int) -> list[tuple[float, int, int]]:
    """Faults overlap, but a child gets its next only once it has worked again. Returns samples of the footprint."""
    draws = random.Random(seed)
    plan = [(draws.choices([*WEIGHTS], [*WEIGHTS.values()])[0], draws.randrange(WORKERS)) for _ in range(faults)]
    print(dict(Counter(fault for fault, _ in plan)), flush=True)
    samples, hits = [], Counter()

    def settled(victim: int | str) -> dict:
        def count(status: dict) -> int:
            if victim == "model":
                return sum(fault["count"] for fault in status["faults"] if "worker" not in fault["who"])
            return status["workers"][victim]["restarts"]

        before = run.until(lambda status: count(status) >= hits[victim])
        if victim == "model":
            run.until(lambda status: status["learner"]["state"] in ("waiting", "learning"))
            return run.training()
        return run.until(lambda status: status["workers"][victim]["steps"] > before["workers"][victim]["steps"])

    run.training()
    for number, (fault, worker) in enumerate(plan):
        victim = "model" if fault.startswith(("learner", "inference")) else worker
        inject(run, fault, worker, settled(victim))
        hits[victim] += 1
        if (number + 1) % max(1, faults // 10) == 0:
            for each in list(hits):
                settled(each)
            supervisor = psutil.Process(run.process.pid)
            samples.append((supervisor.memory_info().rss / 2**20, supervisor.num_fds(), len(supervisor.children(True))))
            print("{} faults: supervisor {:.1f} MB, {} descriptors, {} processes".format(number + 1, *samples[-1]))
    return samples


def main(faults: int, seed: int) -> None:
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as folder, Cli(Path(folder)) as cli:
        run = cli.start(*FAULTY, *SETTINGS.split(), f"seed={seed}")
        samples = soak(run, faults, seed)
        children = [child.pid for child in psutil.Process(run.process.pid).children(True)]
        summary, metrics = run.stop().summary, run.metrics  # a failed audit would have ended the run with 1
    reported = sum(fault["count"] for fault in summary["faults"])
    first, last = metrics[0]["hit_rate"], fmean(row["hit_rate"] for row in metrics[-50:])
    print(f"{reported} faults reported in {time.monotonic() - started:.0f} s; {summary['steps']:,} steps audited")
    print(f"right actions: {first:.0%} at first, {last:.0%} at the end")
    memory, descriptors, processes = zip(*samples, strict=True)
    checks = {
        "every fault was reported once": reported == faults,
        "the agent learned": last > 0.9,
        "memory stayed flat": memory[-1] < memory[0] + 10,
        "descriptors stayed flat": max(descriptors) <= min(descriptors) + 2,  # a status request, a file being written
        "no process was left": len(set(processes)) == 1 and not any(map(alive, children)),
    }
    sys.exit(
        f"Not so: {', '.join(name for name, held in checks.items() if not held)}" if not all(checks.values()) else 0
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    main(**vars(parser.parse_args()))
