"""Showing a sweep while it goes on, and a comparison."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any

from asyncrl.cli.display import screens
from asyncrl.cli.display.progress import Printer
from asyncrl.cli.display.text import printable, typed_path
from asyncrl.results.groups import shown
from asyncrl.storage import layout
from asyncrl.units import duration, number, plural

if TYPE_CHECKING:
    from asyncrl.results.comparison import Score
    from asyncrl.sweeps.sweep import Sweep

_REFRESH_S = 0.5
_MOST_COLUMNS = 6


class _Lines(screens.Lines):
    def show(self, progress: dict[str, Any]) -> None:
        if progress["live"] and self.is_due():
            for name, status in progress["live"].items():
                self.write(status, run=name, ended=f"{progress['ended']}/{progress['total']}")


class _Panel(screens.Panel):
    def show(self, progress: dict[str, Any]) -> None:
        from rich.progress_bar import ProgressBar
        from rich.table import Table

        ended, total = progress["ended"], progress["total"]
        grid = Table.grid(padding=(0, 2))
        grid.add_row("sweep", ProgressBar(total, ended, width=16), f"{ended:,} of {total:,} ended", style="bold")
        for name, status in progress["live"].items():
            bar = ProgressBar(status["total_steps"], status["steps"], width=16)
            facts = f"return {number(status['return_mean'])}, {duration(status['eta_s'])} left"
            state = "outage" if status["outage"] else status["state"]
            grid.add_row(printable(name), bar, facts if state == "running" else state)
        self._live.update(grid, refresh=True)


@contextlib.asynccontextmanager
async def showing(sweep: Sweep) -> AsyncIterator[None]:
    async def refresh() -> None:
        while True:
            live = {name: run.lifetime.snapshot() for name, run in sweep.live.items()}
            printer.put({"ended": sweep.ended, "total": sweep.total, "live": live})
            await asyncio.sleep(_REFRESH_S)

    printer = Printer(_Panel, _Lines)
    sweep.say = printer.put
    printer.start()
    folder, count = typed_path(str(sweep.plan.folder)), plural(sweep.total, "trial" if sweep.plan.trials else "run")
    earlier = f", of which {sweep.ended:,} ended earlier" if sweep.ended else ""
    printer.put(
        f"{count} in {folder}{earlier}; {len(sweep.shares)} at a time, on {plural(sweep.shares[0].cores, 'core')} each."
    )
    printer.put(f"Watch with: asyncrl board {folder}")
    refreshing = asyncio.create_task(refresh())
    try:
        yield
    except asyncio.CancelledError:
        printer.put("The runs are saved and stopped. The same command continues the sweep.")
        raise
    finally:
        refreshing.cancel()
        await printer.finish()


def table(scores: list[Score], metric: str) -> str:
    if not scores:
        return "There are no runs to compare."
    keys = list(scores[0].group.settings)
    in_columns = 0 < len(keys) <= _MOST_COLUMNS
    names = keys if in_columns else ["settings"]
    decimals = _decimals(scores)
    rows = [[*names, "runs", "steps", metric, "95% interval", ""]]
    for score in scores:
        settings = [shown(score.group.settings[key]) for key in keys] if in_columns else [score.group.label]
        steps = sorted({run.status["steps"] for run in score.counted})
        span = " to ".join(f"{count:,}" for count in dict.fromkeys(steps[:1] + steps[-1:])) or "-"
        mean, low, high = ("-" if x is None else f"{x:,.{decimals}f}" for x in (score.mean, score.low, score.high))
        interval = "-" if score.low is None else f"{low} to {high}"
        rows.append([*settings, str(len(score.counted)), span, mean, interval, "; ".join(score.notes)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    sides = "<" * len(names) + ">>>><"
    lines = [
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, sides, widths, strict=True)).rstrip()
        for row in rows
    ]
    return "\n".join([*lines, *_caution(scores)])


def ending(sweep: Sweep, scores: list[Score]) -> str:
    """The comparison, and what to type next."""
    folder = sweep.plan.folder
    lines = [table(scores, sweep.plan.metric), ""]
    if sweep.failures:
        lines.append(f"{plural(len(sweep.failures), 'run')} failed:")
        lines += [f"  {name}: {report.splitlines()[0]}" for name, report in sweep.failures.items()]
    if any(score.counted for score in scores):
        lines.append(f"Plot:  {typed_path(str(folder / layout.PLOT))}")
    if best := sweep.best(scores):
        lines += [f"Best:  {best.group.label}", f"Run it:  asyncrl run {typed_path(str(folder / layout.BEST))}"]
    return "\n".join(lines)


def _decimals(scores: list[Score]) -> int:
    """Enough for three digits of each mean, and two of the narrowest interval."""
    sizes = [abs(score.mean) / 100 for score in scores if score.mean]
    sizes += [
        (s.high - s.low) / 10 for s in scores if s.low is not None and s.high is not None and s.high - s.low > 1e-9
    ]
    return min(max([1, *(-math.floor(math.log10(size)) for size in sizes)]), 8)


def _caution(scores: list[Score]) -> list[str]:
    if len(finished := [score for score in scores if score.finished]) < 2:
        return []
    a, b = finished[:2]
    if a.low is None or a.high is None or b.low is None or b.high is None:
        return ["One run gives no interval, so the order may be chance. Add seeds, as in seed=1,2,3."]
    overlap = max(a.low, b.low) < min(a.high, b.high)
    return ["The intervals of the best two overlap, so their order may be chance."] if overlap else []
