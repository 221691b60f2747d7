"""How much of the machine this process may use.

Linux grants any allocation, and kills the process when it is used, so a large one is checked first.
"""

import contextlib
import functools
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_MEMBERSHIP = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")
# For cgroup v2 and v1: the files of the limit and the usage, and how statistics begin.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)
_WORKER_COUNTS = (
    "LOCAL_WORLD_SIZE",
    "LOCAL_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
)
_NEGLIGIBLE_BYTES = 16 << 20
_RESERVE_BYTES = 128 << 20  # for the buffers of a write, and for whatever training needs next


def fits(size: int) -> bool:
    """Whether this process can use so many more bytes, and each fellow worker on its host too."""
    if size < _NEGLIGIBLE_BYTES:
        return True
    needed = size * workers_on_host()
    return needed + needed // 10 + _RESERVE_BYTES <= min(_headrooms())


def workers_on_host() -> int:
    """As torchrun, DeepSpeed or Open MPI says. SLURM gives each task cores of its own."""
    for name in _WORKER_COUNTS:
        if count := re.match(r"[1-9][0-9]{0,5}", os.environ.get(name, "")):
            return int(count[0])
    return 1


@functools.cache
def core_quota() -> float:
    """A container may see all of its host's cores, and get the time of only a few."""
    quotas = [math.inf]
    for group in _groups("cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # It has no limit.
                time, period = map(int, " ".join((group / f).read_text() for f in files).split())
                quotas.append(time / period if time > 0 else math.inf)
    return min(quotas)


def _headrooms() -> Iterator[int]:
    """What is left of the machine's memory, and under each limit that applies to this process."""
    import psutil

    yield psutil.virtual_memory().available
    for group in _groups("memory"):
        for files in _MEMORY_FILES:
            with contextlib.suppress(OSError, ValueError):  # It has no limit.
                yield _headroom(group, *files)


def _groups(controller: str) -> Iterator[Path]:
    """The folders of the control groups that may limit this process. Only Linux has them."""
    with contextlib.suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                # A container may see its own group as the root, so every parent is tried.
                group = PurePosixPath(path.lstrip("/"))
                yield from (_GROUPS / controllers / each for each in (group, *group.parents))


def _headroom(group: Path, limit: str, usage: str, prefix: str) -> int:
    free = int((group / limit).read_text()) - int((group / usage).read_text())
    counts = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
    # The usage includes cached files, which the kernel drops before it kills anything.
    return free + sum(int(counts.get(f"{prefix}{n}_file", 0)) for n in ("active", "inactive"))
