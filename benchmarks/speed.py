"""Run asyncrl and Stable-Baselines3 in turn on some workloads, and print the ratios of their speeds.

python -m benchmarks.speed cartpole halfcheetah
python -m benchmarks.speed pong halfcheetah --device cuda
python -m benchmarks.speed --report docs/speed.png
"""

import argparse
import json
import sys
import time
from pathlib import Path
from statistics import median

from asyncrl.process.system import cpu_count
from benchmarks.live import output_of, running
from benchmarks.workloads import WORKLOADS, Workload, steady_rate

RESULTS = Path("runs/speed")
CORES = cpu_count()


def ours(workload: Workload, seconds: float, *words: str) -> float:
    return steady_speed((*workload.words(), *words), seconds)


def steady_speed(words: tuple[str, ...], seconds: float, prefix: tuple[str, ...] = ()) -> float:
    with running(*words[:1], "seed=1", *words[1:], prefix=prefix) as run:
        if "learner.compile=true" in words and "learner.device=cuda" not in words:
            run.wait_for(lambda: any(event["event"] == "compile" for event in run.lines("events.jsonl")))
        skipped = len(run.wait_for(run.lines)) - 1
        time.sleep(seconds)
        rows = run.wait_for(lambda: len(rows := run.lines()[skipped:]) >= 3 and rows)
    return steady_rate([(row["elapsed_s"], row["steps"]) for row in rows])


def limit(workload: Workload) -> float:
    """Bare env steps per second, on all cores or with all envs waiting at once."""
    if workload.wait_s:
        return workload.envs / workload.wait_s
    env, steps = workload.make(), 0
    env.reset(seed=0)
    actions, start = [env.action_space.sample() for _ in range(200)], time.perf_counter()
    while (spent := time.perf_counter() - start) < 1:
        for action in actions:
            if any(env.step(action)[2:4]):
                env.reset()
        steps += len(actions)
    return CORES * steps / spent


def best_peer_setting(name: str, seconds: float, device: str) -> tuple[str, int]:
    workload = WORKLOADS[name]
    vectors = ["subproc"] if workload.wait_s else ["dummy"] if workload.envs == 1 else ["dummy", "subproc"]
    settings = [(vector, threads) for vector in vectors for threads in sorted({1, CORES})]
    trials = {setting: float(output_of("benchmarks.peer", name, *setting, seconds / 4, device)) for setting in settings}
    print(f"{name}: peer settings (vector env, threads): " + ", ".join(f"{s} {r:,.0f}" for s, r in trials.items()))
    return max(trials, key=trials.__getitem__)


def compare(
    name: str, rounds: int, seconds: float, device: str, words: list[str], sbx: str | None, *, compiled: bool
) -> None:
    workload, words = WORKLOADS[name], [f"learner.device={device}", *words]
    runners = {"plain": lambda: ours(workload, seconds, "learner.compile=false", *words)}
    if compiled and (workload.compiles or (device != "cpu" and "model.memory" not in workload.ours)):
        runners["compiled"] = lambda: ours(workload, seconds, "learner.compile=true", *words)
    if workload.peer_class:
        setting = best_peer_setting(name, seconds, device)
        runners["peer"] = lambda: float(output_of("benchmarks.peer", name, *setting, seconds, device))
    if sbx and workload.in_sbx:
        arguments = name, *setting, seconds, device, "sbx"
        runners["sbx"] = lambda: float(output_of("benchmarks.peer", *arguments, python=sbx))
    rates: dict[str, list[float]] = {runner: [] for runner in runners}
    for _ in range(rounds):
        for runner, measure in runners.items():
            rates[runner].append(measure())
        print("  " + ", ".join(f"{runner} {found[-1]:,.0f}" for runner, found in rates.items()), flush=True)
    RESULTS.mkdir(parents=True, exist_ok=True)
    (RESULTS / f"{name}.json").write_text(json.dumps(rates := {**rates, "limit": [limit(workload)]}))
    print(row(name, rates), flush=True)


def row(name: str, rates: dict[str, list[float]]) -> str:
    """Steps per second; then the median ratio of plain and compiled to the faster peer."""
    cells = [
        f"{median(rates[key]):,.0f}" if key in rates else "" for key in ("plain", "compiled", "peer", "sbx", "limit")
    ]
    peer = max(rates.get("peer", []), rates.get("sbx", []), key=lambda turns: median(turns or [0]))
    for key in ("plain", "compiled"):
        ratios = [a / b for a, b in zip(rates.get(key, []), peer, strict=False)]
        cells.append(f"{median(ratios):.2f}" if ratios else "")
    return f"| `{name}` | {' | '.join(cells)} |"


def report(picture: Path) -> None:
    import matplotlib.pyplot as plt

    results = {name: json.loads(path.read_text()) for name in WORKLOADS if (path := RESULTS / f"{name}.json").exists()}
    figure, panel = plt.subplots(figsize=(9, 4.5), layout="constrained")
    marks = {"peer": ("Stable-Baselines3", "s"), "plain": ("asyncrl", "o"), "compiled": ("asyncrl, compiled", "D")}
    for key, (label, marker) in {**marks, "sbx": ("SBX", "^"), "limit": ("bare envs", "|")}.items():
        if points := [(median(rates[key]), i) for i, rates in enumerate(results.values()) if key in rates]:
            panel.scatter([x for x, _ in points], [y for _, y in points], label=label, marker=marker, zorder=2)
    panel.set(xscale="log", xlabel="env steps per second, in training", yticks=range(len(results)))
    panel.set_yticklabels(results)
    panel.invert_yaxis()
    panel.grid(alpha=0.3)
    panel.legend()
    figure.savefig(picture, dpi=80)
    print("\n".join(row(name, rates) for name, rates in results.items()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}; by default all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=4, help="training time of each run")
    parser.add_argument("--device", default="cpu", help="for both learners")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="further settings for asyncrl")
    parser.add_argument("--sbx", metavar="PYTHON", help="of a virtual environment with sbx-rl and asyncrl: time it too")
    parser.add_argument("--plain", action="store_true", help="leave out the compiled runs, whose builds take minutes")
    parser.add_argument("--report", type=Path, metavar="PICTURE", help="run nothing; report the stored results")
    options = parser.parse_args()
    if options.report:
        sys.exit(report(options.report))
    for workload_name in options.workloads or [name for name in WORKLOADS if name != "pong-wide"]:
        compare(
            workload_name,
            options.rounds,
            options.seconds,
            options.device,
            options.set,
            options.sbx,
            compiled=not options.plain,
        )
