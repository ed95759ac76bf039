"""The operating system, as the rest of the package sees it. `posix` and `windows` each provide the same names."""

import sys

from asyncrl.process import limits

if sys.platform == "win32":
    from asyncrl.process.windows import inside, launch, machine
else:
    from asyncrl.process.posix import inside, launch, machine

# Starting children, and ending them with all that they started.
Launcher = launch.Launcher
Process = launch.Process
socket_pair = launch.socket_pair

# Inside a child.
settle = inside.settle
stack_requests = inside.stack_requests
descendants = inside.descendants
run_until_readable = inside.run_until_readable
keep_freed_memory = inside.keep_freed_memory

# In any process.
Segment = machine.Segment
try_lock = machine.try_lock
free_descriptors = machine.free_descriptors
quote = machine.quote
memory_limit = limits.memory_limit
cpu_count = limits.cpu_count

# For a program that owns its process, as the command line does.
stop_signals = machine.stop_signals
run_main = machine.run_main
