"""Statuses and events in words."""

import os
import re
import sys
from pathlib import Path
from typing import Any

from asyncrl.process.system import quote
from asyncrl.units import duration, number, plural

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_REASONS = {
    "total_steps": "",
    "max_time_s": " on reaching max_time_s",
    "stop_at_return": " on reaching stop_at_return",
    "request": " on request",
}


def printable(text: str) -> str:
    """An env's text stays text: it cannot move the cursor or retitle the window."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def typed_path(path: str) -> str:
    """The path as one would type it from here."""
    return quote(os.path.relpath(path) if Path(path).is_relative_to(Path.cwd()) else path)


def worker_states(status: dict[str, Any]) -> str:
    states = [worker["state"] for worker in status["workers"]]
    return ", ".join(f"{states.count(state)} {state}" for state in sorted(set(states))) or "none yet"


def limit(split: dict[str, Any]) -> str:
    return (
        f"{split['limit']} (workers {split['workers_in_envs']:.0%} in envs, {split['workers_in_inference']:.0%} in "
        f"inference; learner {split['learner_busy']:.0%} busy)"
    )


def outage_text(outage: dict[str, Any]) -> str:
    cause = outage["cause"].partition("\n")[0]
    return f"{plural(outage['envs_down'], 'env')} down for {duration(outage['since_s'])}: {cause}"


def fault_rate(status: dict[str, Any]) -> str:
    restarts, text = status["restarts"], plural(status["restarts"], "restart")
    return f"{text}, one in {status['steps'] // restarts:,} steps" if 10 <= restarts <= status["steps"] else text


def event_text(event: dict[str, Any]) -> str | None:
    """What to tell a person about an event, if anything."""
    name, count = event["event"], event.get("count", 1)
    if name in ("fault", "warning"):
        if count == 1:
            return str(event["report"])
        is_round = count == 2 or str(count).strip("0") == "1"
        return f"The same {name} again, {count} times so far: {event['who']} {event['action']}." if is_round else None
    if name == "started":
        resumed = f"Resuming from step {event['steps']:,}. " if event["steps"] else ""
        return (
            f"{resumed}{plural(event['env.count'], 'env')} in {plural(event['workers.count'], 'worker')}, with "
            f"{event['workers.inference']} inference ({event['reason']}). Seed {event['seed']}.\n"
            f"Model on {event['learner.device']}, {event['parameters']:,} parameters: {event['model']}."
            + (f"\n{event['agents']}" if "agents" in event else "")
        )
    if name == "evaluation":
        text = f"Evaluation at step {event['steps']:,}: {scores(event)}{' The best so far.' if event['best'] else ''}"
        if skipped := event.get("skipped"):
            text += f" Skipped {plural(skipped, 'evaluation')} for lack of time; raise eval.every_steps."
        return text
    if name in ("paused", "unpaused"):
        return f"The run is {name}."
    if name == "stopping" and event["reason"] == "SIGINT":
        return "Saving and stopping. Press Ctrl-C again to quit at once."
    return None if name == "failed" else event.get("message")


def print_event(event: dict[str, Any]) -> None:
    if words := event_text(event):
        print(printable(words), file=sys.stderr)


def scores(result: dict[str, Any]) -> str:
    returns, failed = result["returns"], result.get("failed", 0)
    cause = f": {result['error'].splitlines()[0]}" if result.get("error") else "."
    if not returns:
        return f"failed, as none of its {plural(failed, 'episode')} could be finished{cause}"
    parts = [
        f"return {number(result['return_mean'])} ± {number(result['return_std'])} over "
        f"{plural(len(returns), 'episode')}, from {number(min(returns))} to {number(max(returns))}."
    ]
    if "win_rate" in result:
        parts.append(f"Won {result['win_rate']:.1%}, drew {result['draw_rate']:.1%}, lost {result['loss_rate']:.1%}.")
    if by_agent := result.get("return_by_agent"):
        parts.append(f"By agent: {', '.join(f'{name} {number(mean)}' for name, mean in by_agent.items())}.")
    info = dict(result.get("info", {}))
    if "is_success" in info:
        parts.append(f"Success rate {info.pop('is_success'):.0%}.")
    means = [f"{key} {number(value)}" for key, value in info.items()]
    means += [f"total {key} {number(value)}" for key, value in result.get("info_sum", {}).items()]
    if means:
        parts.append(f"Means: {', '.join(means)}.")
    if result["capped"]:
        parts.append(f"{result['capped']} did not end and were capped at eval.max_episode_steps.")
    if failed:
        parts.append(f"{failed} more failed and could not be finished, so the true mean may differ{cause}")
    return " ".join(parts)


def survived(status: dict[str, Any]) -> list[str]:
    if not (faults := status.get("faults")):
        return []
    total = plural(sum(fault["count"] for fault in faults), "fault")
    heading = f"It survived {total}, with {fault_rate(status)} (full reports in events.jsonl):"
    worst = sorted(faults, key=lambda fault: -fault["count"])[:5]
    return [
        heading,
        *(f"  {plural(fault['count'], 'time')}, first: {fault['message'].splitlines()[0][:200]}" for fault in worst),
    ]


def ending(status: dict[str, Any]) -> str:
    """How the run did, and what to type next."""
    folder, state = typed_path(status["dir"]), status["state"]
    if state == "failed":
        return f"The run failed after {status['steps']:,} steps; its logs are in {folder}.\n{status['error']['report']}"
    why = _REASONS.get(status["reason"], f" by {status['reason']}")
    lines = [
        f"{state.capitalize()}{why} after {status['steps']:,} steps in {duration(status['elapsed_s'])} "
        f"({status['steps_per_s']:,.0f} steps/s)."
    ]
    if state == "finished" and status["steps"] and not status["steps_per_s"] and status["reason"] != "max_time_s":
        lines = [f"Nothing was trained: at step {status['steps']:,}, the run had already reached {status['reason']}."]
    if status["return_mean"] is None:
        lines.append("No episode has ended.")
    else:
        recent = plural(min(status["episodes"], 100), "episode")
        lines.append(f"Mean return of the last {recent}: {number(status['return_mean'])}")
    if (rating := status["metrics"].get("rating")) is not None:
        lines.append(f"Rating: {rating:.0f}, where the first policy has 0")
    lines += survived(status)
    if status["checkpoint"]:
        lines.append(f"Evaluate it:  asyncrl eval {folder}")
    more = (
        f" total_steps={2 * max(status['total_steps'], status['steps'])}" if status["reason"] == "total_steps" else ""
    )
    more = " stop_at_return=null" if status["reason"] == "stop_at_return" else more
    return "\n".join([*lines, f"Train on:     asyncrl run --resume --dir {folder}{more}"])


def overview(status: dict[str, Any]) -> str:
    """A status, for `asyncrl status`."""
    steps = f"{status['steps']:,} of {status.get('total_steps', 0):,}"
    rows = [("state", status["state"]), ("steps", steps), ("return", number(status.get("return_mean")))]
    for name, value in status.get("metrics", {}).items():
        if name == "rating" or name.startswith("return/"):  # with several agents
            rows.append((name.replace("return/", "  "), number(value)))
    rows.append(("speed", f"{status.get('steps_per_s', 0):,.0f} steps/s"))
    rows.append(("elapsed", duration(status.get("elapsed_s"))))
    if status.get("eta_s") is not None:
        rows.append(("left", duration(status["eta_s"])))
    if status.get("waiting_for"):
        rows.append(("waiting for", status["waiting_for"]))
    if outage := status.get("outage"):
        rows.append(("outage", outage_text(outage)))
    if split := status.get("bottleneck"):
        rows += [("limited by", limit(split)), ("", split["advice"])]
    if status.get("checkpoint"):
        rows.append(("checkpoint", f"step {status['checkpoint']['steps']:,}"))
    children = [(f"worker {worker['id']}", worker) for worker in status["workers"]]
    for name, child in [*children, *((name, status.get(name)) for name in ("learner", "inference", "evaluator"))]:
        if child:
            facts = [
                child["state"],
                child.get("node") and f"node {child['node']}",
                child["pid"] and f"pid {child['pid']}",
                child.get("device"),
            ]
            facts.append(child["memory_mb"] and f"{child['memory_mb']:.0f} MB")
            facts.append("share" in child and f"{child['share']:.0%} of the steps")
            facts.append(child["restarts"] and plural(child["restarts"], "restart"))
            rows.append((name, ", ".join(fact for fact in facts if fact)))
    lines = [f"{name:<12} {value}" for name, value in rows] + survived(status)
    return "\n".join(lines + ([status["error"]["report"]] if status.get("error") else []))


def listing(statuses: list[dict[str, Any]]) -> str:
    if not statuses:
        return "There are no runs under ./runs."
    rows = [("run", "state", "steps", "return")]
    rows += [(s["dir"], s["state"], f"{s['steps']:,}", number(s.get("return_mean"))) for s in statuses]
    width = max(len(row[0]) for row in rows)
    return "\n".join(f"{run:<{width}}  {state:<8}  {steps:>13}  {mean:>9}" for run, state, steps, mean in rows)
