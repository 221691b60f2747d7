"""Tells, where it can be proved, whether the process that left a file is still running."""

import contextlib
import functools
import os
import socket
import sys
from typing import Any

# A writer that cannot be proved dead is taken for dead once its files have been unchanged so long.
ABANDONED_SECONDS = 3600.0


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
        return process.create_time() - (psutil.boot_time() if sys.platform == "linux" else 0)
    except psutil.NoSuchProcess:
        if sys.platform != "win32" and pid > 0:
            # Clusters often hide other users' processes. For one of those, this raises.
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, 0)
        return None


def identity() -> dict[str, Any]:
    """This process, as JSON for `is_alive`."""
    return {"host": host(), "pid": os.getpid(), "started": _started(os.getpid())}


def is_alive(who: Any) -> bool | None:
    """None if there is no telling: another host, no permission, or not an `identity` at all."""
    import psutil

    try:
        if who["host"] != host():
            return None
        started = _started(who["pid"])
        return started is not None and bool(abs(started - who["started"]) < 2)
    except (psutil.Error, OSError, LookupError, TypeError, ValueError, OverflowError):
        return None


def was_running_at(pid: int, moment: float) -> bool:
    """Whether a process of this host lives, and is old enough to have written a file then."""
    import psutil

    try:
        process = psutil.Process(pid)
        return process.status() != psutil.STATUS_ZOMBIE and process.create_time() < moment + 2
    except psutil.AccessDenied:
        return True
    except (psutil.Error, OverflowError, ValueError):
        return False
