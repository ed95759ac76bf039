"""The command line. Only here are signals handled, the loop chosen and exit codes set."""

import io
import signal
import sys


def main() -> None:
    # Until a run installs its own handlers, there is nothing to save: leave quietly, with the usual code.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack a letter of a path or of an error
        sys.stdout.reconfigure(errors="backslashreplace")

    from asyncrl.cli.client import Unreachable
    from asyncrl.cli.commands import commands
    from asyncrl.cli.display.text import printable
    from asyncrl.errors import CheckpointError, ConfigError, RunFailed

    try:
        commands(prog_name="asyncrl", windows_expand_args=False)  # or a setting would be read as a file pattern
    except (ConfigError, CheckpointError, RunFailed, Unreachable) as error:
        print(printable(str(error)), file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
