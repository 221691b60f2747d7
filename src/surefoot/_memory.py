"""Whether a large allocation is safe. Linux grants any, and kills the process when it is used."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

_MEMBERSHIP = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")
# For cgroup v2 and v1: the folder, the files of the limit and the usage, and how statistics begin.
_LAYOUTS = {
    "": ("", "memory.max", "memory.current", ""),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
_NEGLIGIBLE_BYTES = 16 << 20
_RESERVE_BYTES = 128 << 20  # for the buffers of a write, and for whatever training needs next


def fits(size: int) -> bool:
    """Whether this process can use so many more bytes, and each fellow worker on its host too."""
    if size < _NEGLIGIBLE_BYTES:
        return True
    workers = os.environ.get("LOCAL_WORLD_SIZE", "")
    needed = size * (int(workers) if workers.isdecimal() else 1)
    return needed + needed // 10 + _RESERVE_BYTES <= min(_headrooms())


def _headrooms() -> Iterator[int]:
    """What is left of the machine's memory, and under each limit that applies to this process."""
    yield psutil.virtual_memory().available
    with contextlib.suppress(OSError):  # Only Linux has control groups.
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controller, path = line.split(":", 2)
            if controller in _LAYOUTS:
                folder, *files = _LAYOUTS[controller]
                # A container may see its own group as the root, so every parent is tried.
                group = PurePosixPath(path.lstrip("/"))
                for each in (group, *group.parents):
                    with contextlib.suppress(OSError, ValueError):  # It has no limit.
                        yield _headroom(_GROUPS / folder / each, *files)


def _headroom(group: Path, limit: str, usage: str, prefix: str) -> int:
    free = int((group / limit).read_text()) - int((group / usage).read_text())
    counts = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
    # The usage includes cached files, which the kernel drops before it kills anything.
    return free + sum(int(counts.get(f"{prefix}{n}_file", 0)) for n in ("active", "inactive"))
