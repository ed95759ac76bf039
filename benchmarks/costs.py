"""What a run costs besides its training speed.

python -m benchmarks.costs launch workers memory calls paths
"""

import argparse
import asyncio
import json
import shutil
import subprocess
import sys
import tempfile
import time
from statistics import median

import psutil

import asyncrl
from benchmarks.live import Live, pss_mb, running
from benchmarks.workloads import WORKLOADS
from tests.harness import fetch

WINDOW_S = 3
_DQN, _SAC = "algo.name=dqn algo.effort=low", "algo.name=sac algo.effort=low"
PATHS = {
    "ppo, 1 env": "CartPole-v1 env.count=1",
    "ppo, 16 envs": "CartPole-v1",
    "ppo, 1,000 envs": "CartPole-v1 env.count=1000",
    "ppo, central inference": "CartPole-v1 workers.inference=central",
    "ppo, GRU": "CartPole-v1 model.memory=gru",
    "ppo, LSTM": "CartPole-v1 model.memory=lstm",
    "ppo, your own encoder": "CartPole-v1 model.encoder=benchmarks.encoder:small",
    "ppo, Tuple observations": "Blackjack-v1",
    "ppo, grid and text in a Dict": "minigrid:MiniGrid-Empty-5x5-v0",
    "impala": "Acrobot-v1 algo.name=impala",
    "a2c": "Acrobot-v1 algo.name=a2c",
    "ppo, evaluated every 10,000 steps": "CartPole-v1 eval.every_steps=10000",
    "ppo, several agents": "mpe2.simple_spread_v4:parallel_env",
    "ppo, medium": "CartPole-v1 algo.effort=medium",
    "dqn": f"Acrobot-v1 {_DQN}",
    "dqn, replay not saved": f"Acrobot-v1 {_DQN} checkpoint.replay=false",
    "dqn, Tuple observations": f"Blackjack-v1 {_DQN}",
    "dqn, grid and text in a Dict": f"minigrid:MiniGrid-Empty-5x5-v0 {_DQN}",
    "dqn, pictures": f"ALE/Pong-v5 {_DQN}",
    "dqn, pictures, replay not saved": f"ALE/Pong-v5 {_DQN} checkpoint.replay=false",
    "dqn, medium": "Acrobot-v1 algo.name=dqn algo.effort=medium",
    "sac": f"Pendulum-v1 {_SAC}",
    "sac, goals": f"gymnasium_robotics:PointMaze_UMaze-v3 {_SAC}",
    "sac, goals not relabelled": f"gymnasium_robotics:PointMaze_UMaze-v3 {_SAC} algo.relabel_goals=false",
    "sac, medium": "Pendulum-v1 algo.name=sac",
    "sac, medium, 348 observations": "Humanoid-v5 algo.name=sac",
}


def _timed(action) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def _command_s(*words: object) -> float:
    command = [sys.executable, "-m", "asyncrl", *map(str, words)]
    return _timed(lambda: subprocess.run(command, check=True, capture_output=True))


def _rate(run: Live, during=lambda: time.sleep(WINDOW_S)) -> float:
    first = len(run.wait_for(run.lines))
    during()
    rows = run.wait_for(lambda: len(rows := run.lines()[first:]) >= 2 and rows)
    return (rows[-1]["steps"] - rows[0]["steps"]) / (rows[-1]["elapsed_s"] - rows[0]["elapsed_s"])


def _status_s(run: Live, route: str = "/status", method: str = "GET") -> float:
    address = json.loads((run.folder / "http.json").read_text())
    return _timed(lambda: fetch(address["url"] + route, address["token"], method))


def launch() -> None:
    for name in ("slow", "cartpole"):
        start = time.time()
        with running(*WORKLOADS[name].words(), "learner.compile=false") as run:
            first_s = run.wait_for(run.lines)[0]["time"] - start
            print(f"{name}: first update after {first_s:.1f} s; {pss_mb(run.process.pid):,.0f} MB in all processes")
            print(f"  checkpoint {1000 * median(_status_s(run, '/checkpoint', 'POST') for _ in range(5)):.0f} ms")
            run.process.terminate()
            print(f"  SIGTERM to exit {_timed(run.process.wait):.2f} s")
            if name == "cartpole":
                policy = asyncrl.load_policy(run.folder)
                print(f"  act {1e6 * median(_timed(lambda: policy.act([0, 0, 0, 0])) for _ in range(999)):.0f} µs")  # noqa: B023
                print(f"  eval {_command_s('eval', run.folder):.1f} s; status {_command_s('status', run.folder):.2f} s")
    print(f"--help {_command_s('--help'):.2f} s")


def workers() -> None:
    """The supervisor's share of one core, and how long `/status` takes, as it has more children to watch."""
    for count in (2, 32, 256):
        words = (f"env.count={count}", f"workers.count={count}", "algo.rollout_steps=64", "learner.compile=false")
        with running(WORKLOADS["slow"].env, *words, "workers.inference=central", "algo.epochs=1") as run:
            run.wait_for(run.lines)
            supervisor = psutil.Process(run.process.pid)
            supervisor.cpu_percent()
            rate, share = _rate(run), supervisor.cpu_percent()
            delays = sorted(time.sleep(0.01) or _status_s(run) for _ in range(200))
        print(
            f"{count} workers: {rate:,.0f} steps/s; supervisor {share:.0f}% of a core; p99 {1000 * delays[-3]:.0f} ms"
        )


def memory() -> None:
    """Over ten times the default `total_steps`."""
    with running(*WORKLOADS["cartpole-vector"].words(), "algo.epochs=1") as run:
        for steps in (10**6, 10**7):
            run.wait_for(lambda steps=steps: time.sleep(1) or any(row["steps"] >= steps for row in run.lines()[-1:]))
            supervisor = psutil.Process(run.process.pid).memory_info().rss / 1e6
            print(f"{steps:,} steps: supervisor {supervisor:.1f} MB, all processes {pss_mb(run.process.pid):.0f} MB")


def calls() -> None:
    """How long a call into the envs takes during training, which includes the rest of the rollout in hand."""

    async def median_s(target: str, count: int, folder: str) -> float:
        async with asyncrl.start(target, dir=folder, total_steps=10**10, env={"count": count}) as run:
            await anext(event async for event in run.events() if event["event"] == "update")
            delays = []
            for _ in range(9):
                start = time.perf_counter()
                await run.get_attr("gravity")
                delays.append(time.perf_counter() - start)
                await asyncio.sleep(0.1)
            return median(delays)

    for target, count in ("CartPole-v1", 16), ("CartPole-v1", 1000), (WORKLOADS["slow"].env, 16):
        with tempfile.TemporaryDirectory() as folder:
            print(f"{count} x {target}: get_attr {1000 * asyncio.run(median_s(target, count, folder)):.0f} ms")


def paths() -> None:
    """Default settings, uncompiled."""
    for name, words in PATHS.items():
        with running(*words.split(), "learner.compile=false") as run:
            print(f"| {name} | `{words}` | {_rate(run, lambda: time.sleep(2)):,.0f} |", flush=True)
    status = asyncrl.train("CartPole-v1", dir=run.folder, max_time_s=6, progress=False, learner={"compile": False})
    shutil.rmtree(run.folder)
    print(f"| ppo, 16 envs, from Python | | {status['steps_per_s']:,.0f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measures", nargs="+", choices=("launch", "workers", "memory", "calls", "paths"))
    for measure in parser.parse_args().measures:
        globals()[measure]()
