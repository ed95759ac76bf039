"""The two ways to show progress: a live panel on a terminal, and log lines anywhere else."""

import time
from typing import Any, TextIO

from asyncrl.cli.display.text import fault_rate, limit, outage_text, printable, worker_states
from asyncrl.units import duration, number


class Lines:
    """A line soon after the start, then one every few seconds."""

    def __init__(self, stream: TextIO) -> None:
        import structlog

        self._stream = stream
        # A logger of our own: the host program's logging set-up is not ours to change.
        self._log = structlog.wrap_logger(
            structlog.WriteLogger(stream),
            [
                structlog.processors.TimeStamper("%H:%M:%S", utc=False),
                structlog.processors.LogfmtRenderer(key_order=["timestamp", "event"]),
            ],
            wrapper_class=structlog.BoundLogger,
        )
        self._due, self._interval_s = 0.0, 2.0

    def say(self, text: str) -> None:
        print(printable(text), file=self._stream, flush=True)

    def show(self, status: dict[str, Any]) -> None:
        if self.is_due():
            self.write(status)

    def is_due(self) -> bool:
        if due := time.monotonic() >= self._due:
            self._due, self._interval_s = time.monotonic() + self._interval_s, min(self._interval_s + 1, 10)
        return due

    def write(self, status: dict[str, Any], **leading: str) -> None:
        fields = {key: status[key] for key in ("steps", "steps_per_s", "eta_s", "restarts", "waiting_for")}
        mean = status["return_mean"]
        fields = {**leading, "return_mean": None if mean is None else float(f"{mean:.5g}"), **fields}
        if (rating := status["metrics"].get("rating")) is not None:
            fields["rating"] = round(rating)
        self._log.msg(status["state"], **{key: value for key, value in fields.items() if value is not None})

    def close(self) -> None:
        pass


class Panel:
    def __init__(self, stream: TextIO) -> None:
        from rich.console import Console
        from rich.live import Live

        self._console = Console(file=stream, markup=False, highlight=False, emoji=False)
        options: dict[str, Any] = {"redirect_stdout": False, "redirect_stderr": False}
        self._live = Live(console=self._console, auto_refresh=False, transient=True, **options)
        self._live.start()
        self._console.show_cursor(True)  # a kill would leave it hidden

    def say(self, text: str) -> None:
        self._console.print(printable(text), soft_wrap=True)

    def show(self, status: dict[str, Any]) -> None:
        from rich.progress_bar import ProgressBar
        from rich.table import Table

        steps, total = status["steps"], status["total_steps"]
        bar = Table.grid(padding=(0, 2))
        bar.add_row(ProgressBar(total, min(steps, total), width=24), f"{steps:,} of {total:,} steps")
        grid = Table.grid(padding=(0, 2))
        grid.add_column(style="bold", no_wrap=True)
        grid.add_column(no_wrap=True)
        grid.add_row(status["state"], bar)
        times = f"{duration(status['elapsed_s'])} elapsed, {duration(status['eta_s'])} left"
        grid.add_row("speed", f"{status['steps_per_s']:,.0f} steps/s, {times}")
        grid.add_row("return", f"{number(status['return_mean'])} ({status['episodes']:,} episodes)")
        if (rating := status["metrics"].get("rating")) is not None:
            grid.add_row("rating", f"{rating:.0f}")
        grid.add_row("workers", f"{worker_states(status)}; {fault_rate(status)}")
        if status["outage"]:
            grid.add_row("outage", printable(outage_text(status["outage"])))
        grid.add_row("waiting for", printable(status["waiting_for"] or "-"))
        if status["bottleneck"]:
            grid.add_row("limited by", limit(status["bottleneck"]))
        self._live.update(grid, refresh=True)

    def close(self) -> None:
        self._live.stop()
