"""The cores and the memory that this process may use: the machine's, less what a container or a scheduler withholds."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def memory_limit() -> int:
    """In bytes."""
    limits = [psutil.virtual_memory().total]
    for folder in _cgroups("memory"):
        limits += _numbers(folder / "memory.max") + _numbers(folder / "memory.limit_in_bytes")
    return min(limits)


def cpu_count() -> int:
    counts = [os.cpu_count() or 1]
    with contextlib.suppress(AttributeError, OSError, psutil.Error):  # macOS has no affinity
        counts.append(len(psutil.Process().cpu_affinity()))
    for folder in _cgroups("cpu"):
        first_version = _numbers(folder / "cpu.cfs_quota_us") + _numbers(folder / "cpu.cfs_period_us")
        match _numbers(folder / "cpu.max") or first_version:
            case [quota, period]:
                counts.append(math.ceil(quota / period))
    return max(1, min(counts))


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's control group and those above it. SLURM and systemd set their limits part of the way down."""
    yield from (_CGROUPS, _CGROUPS / controller)
    with contextlib.suppress(OSError, ValueError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or controller in controllers.split(","):  # version 2 names none
                own = PurePosixPath(group.lstrip("/"))
                yield from (_CGROUPS / controllers / path for path in (own, *own.parents))


def _numbers(path: Path) -> list[int]:
    """Nothing if there is no such file or it sets no limit, which it says with `max` or -1."""
    with contextlib.suppress(OSError, ValueError):
        return [number for number in map(int, path.read_text().split()) if number > 0]
    return []
