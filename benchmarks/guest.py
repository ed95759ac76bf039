"""How responsive a run is under full load, and how good a guest it is in a host's event loop.

python -m benchmarks.guest status lag leaks
"""

import argparse
import asyncio
import gc
import signal
import tempfile
import threading
import time
from pathlib import Path

import psutil

import asyncrl
from tests.harness import Cli, fetch

#: Keeps every core busy.
SATURATING = {"env": {"count": 64}, "workers": {"count": psutil.cpu_count()}, "total_steps": 10**10}
REQUESTS = 500
RUNS = 50


def _spread(seconds: list[float]) -> str:
    ordered = sorted(seconds)
    median, p99, worst = (1000 * ordered[int(share * (len(ordered) - 1))] for share in (0.5, 0.99, 1))
    return f"median {median:.1f} ms, p99 {p99:.1f} ms, worst {worst:.1f} ms"


def status(folder: Path) -> None:
    with Cli(folder) as cli:
        run = cli.start("CartPole-v1", *(f"{key}={value}" for key, value in SATURATING.items()))
        children, address = run.training(), run.address
        frozen = {
            "training": None,
            "a worker frozen": children["workers"][0],
            "the learner frozen": children["learner"],
        }
        for name, child in frozen.items():
            if child:
                run.kill(child["pid"], signal.SIGSTOP)
            delays = []
            for _ in range(REQUESTS):
                time.sleep(0.01)
                started = time.perf_counter()
                assert fetch(address["url"] + "/status", address["token"])[0] == 200
                delays.append(time.perf_counter() - started)
            print(f"GET /status, {name}: {_spread(delays)}", flush=True)
            if child:
                run.kill(child["pid"], signal.SIGCONT)
        run.stop()


async def lag(folder: Path) -> None:
    """How late a 5 ms timer fires, from the call to `start` until the run is reaped."""
    delays = []

    async def tick() -> None:
        while True:
            due = time.perf_counter() + 0.005
            await asyncio.sleep(0.005)
            delays.append(time.perf_counter() - due)

    ticking = asyncio.create_task(tick())
    await asyncio.sleep(0)
    settings = {**SATURATING, "max_time_s": 10, "checkpoint": {"every_s": 2}, "http": {"enabled": True}}
    async with asyncrl.start("CartPole-v1", dir=folder / "lag", **settings) as run:
        await run.wait()
    ticking.cancel()
    print(f"The host loop's lag: {_spread(delays)}", flush=True)


async def leaks(folder: Path) -> None:
    me = psutil.Process()
    for number in range(1, RUNS + 1):
        settings = {"total_steps": 32, "env": {"count": 2}, "algo": {"rollout_steps": 16}, "http": {"enabled": True}}
        async with asyncrl.start("CartPole-v1", dir=folder / str(number), **settings) as run:
            await run.wait()
        if number in (2, RUNS):
            gc.collect()
            counts = me.num_fds(), threading.active_count(), len(asyncio.all_tasks()), len(me.children(True))
            sizes = "{} descriptors, {} threads, {} tasks, {} children".format(*counts)
            print(f"After {number} runs: {me.memory_info().rss / 2**20:.1f} MB, {sizes}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="+", choices=["status", "lag", "leaks"])
    for measure in parser.parse_args().measures:
        with tempfile.TemporaryDirectory() as scratch:
            if measure == "status":
                status(Path(scratch))
            else:
                asyncio.run({"lag": lag, "leaks": leaks}[measure](Path(scratch)))
