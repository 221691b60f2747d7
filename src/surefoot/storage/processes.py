"""Tells, where it can be proved, whether the process that left a file is still running."""

from __future__ import annotations

import contextlib
import functools
import os
import socket
import sys
from typing import Any


@functools.cache
def host() -> str:
    """Equal only where a process id means the same: two containers may share a host name."""
    parts = [sys.platform, socket.gethostname()]
    if sys.platform == "linux":
        with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
            parts += [boot.read().strip(), os.readlink("/proc/self/ns/pid")]
    return " ".join(parts)


def _started(pid: int) -> float | None:
    """When a live process began, by a clock that setting the time does not move."""
    import psutil

    try:
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return None
        if sys.platform == "linux":
            # psutil adds the time of the boot, which moves with the clock, and may be a stale one.
            with open(f"/proc/{pid}/stat", "rb") as status:
                return int(status.read().rpartition(b")")[2].split()[19]) / os.sysconf("SC_CLK_TCK")
        if sys.platform == "darwin" and psutil.version_info >= (7, 1):
            # Only this gives the kernel's figure, with no allowance for changes of the clock.
            return float(process._proc.create_time(monotonic=True))  # type: ignore[attr-defined]
        return float(process.create_time())
    except (psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
        if sys.platform != "win32" and pid > 0:
            # Clusters often hide other users' processes. For one of those, this raises.
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, 0)
        return None


def identity() -> dict[str, Any]:
    """This process, as JSON for `is_alive`."""
    return {"host": host(), "pid": os.getpid(), "started": _started(os.getpid())}


def with_id(pid: int) -> dict[str, Any]:
    """Like `identity`, for a process of this host of which only the id was recorded."""
    return {"host": host(), "pid": pid, "started": None}


def is_alive(who: Any) -> bool | None:
    """The one judge of whether a writer lives. No length of silence makes it say False.

    None if there is no telling: another host, no permission, an id that may have been used again,
    or not an `identity` at all.
    """
    import psutil

    try:
        if who["host"] != host():
            return None
        if (started := _started(who["pid"])) is None:
            return False
        return None if who["started"] is None else bool(abs(started - who["started"]) < 2)
    except (psutil.Error, OSError, LookupError, TypeError, ValueError, OverflowError):
        return None
