"""`asyncrl check`."""

import asyncio
import contextlib
import sys
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from asyncrl.agents.policies import Policies
from asyncrl.cli.display import text
from asyncrl.config.sources import Settings
from asyncrl.config.validate import validate
from asyncrl.context import Context
from asyncrl.errors import ConfigError, RunFailed
from asyncrl.evaluation.check import handle as checking
from asyncrl.evaluation.check.messages import Findings
from asyncrl.storage.faults import FaultFiles
from asyncrl.units import duration, number, plural

_SEEDING = {
    "repeats": "the same seed repeats an episode",
    "global": "repeats only through the global random generators, which asyncrl seeds for each worker",
    "differs": "the same seed does not repeat an episode, so deterministic=true will not repeat a run",
}


def examine(settings: Settings, steps: int, *, in_process: bool, folder: Path | None) -> dict[str, Any]:
    context = Context.create(validate(settings), 0)
    folder = folder or Path("runs", time.strftime("check-%Y%m%d-%H%M%S"))
    context.keep_fault = FaultFiles(folder.absolute).keep_now
    if in_process:
        findings = _examine_here(context, steps)
    else:
        findings = asyncio.run(checking.check(context, steps, text.print_event))
    suggested = checking.suggest_settings(context.config, findings, context.cores)
    found = {**asdict(findings), "notes": checking.notes(findings), "suggested": suggested}
    if agents := found.pop("agents"):
        found["agents"] = Policies(agents, context.config).summary()
    return found


def report(found: dict[str, Any]) -> str:
    wall_s, cpu_s = found["timing"]["wall_s"], found["timing"]["cpu_s"]
    step = f"{duration(wall_s)} ({min(cpu_s / wall_s, 1):.0%} CPU), slowest {duration(found['slowest_step_s'])}"
    rows = [
        *found["spaces"].items(),
        *([("agents", found["agents"])] if "agents" in found else []),
        ("contract", f"no fault in {found['steps']:,} random steps and {plural(found['episodes'], 'episode')}"),
        ("random play", f"return {number(found['return_mean'])}, length {number(found['length_mean'])}"),
        ("seeding", _SEEDING[found["seeding"]]),
        ("start", duration(found["start_s"])),
        ("reset", f"{duration(found['reset_s'])}, slowest {duration(found['slowest_reset_s'])}"),
        ("step", step + ", a coroutine" * found["coroutine"]),
        ("memory", f"{found['memory_mb']:.0f} MB, {found['memory_growth_mb']:+.1f} MB while stepping"),
        *(("note", note) for note in found["notes"]),
        ("suggested", " ".join(f"{key}={value}" for key, value in found["suggested"].items())),
    ]
    width = max(len(name) for name, _ in rows)
    return "\n".join(f"{name:<{width}}  {value}" for name, value in rows)


def _examine_here(context: Context, steps: int) -> Findings:
    """With the terminal and no deadline, so that a debugger works."""
    from asyncrl.evaluation.check.service import Checker
    from asyncrl.process.heartbeat import Heartbeat
    from asyncrl.process.serve import fault_from

    sys.path.append(str(Path.cwd()))
    checker = Checker(Heartbeat())
    try:
        findings = checker.examine(context.recipe, steps, checking.SECONDS)
        checker.close()
    except ConfigError:
        raise
    except Exception as error:
        fault = replace(fault_from(error, checker.heartbeat.read()), who="the env")
        raise RunFailed(fault.scrubbed(context.events.redact)) from None
    finally:
        with contextlib.suppress(Exception):  # a consequence of the first fault
            checker.close()
    return findings
