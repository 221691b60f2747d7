"""Starts Python itself on the script, so that nothing about running one has to be imitated.

Protection gets in through `boot/sitecustomize.py`, by way of the environment, and so reaches every
Python process that the script starts as well.
"""

import os
import sys

VARIABLE = "SUREFOOT_PROTECT"  # boot/sitecustomize.py reads it
_PATIENCE = "SUREFOOT_PATIENCE"
_RESUME = "SUREFOOT_RESUME"
_BOOT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")
MIRRORS = "SUREFOOT_MIRRORS"  # tells the script's children what is being mirrored already


def is_mirrored(folder: str) -> bool:
    """Whether that very folder has been given a mirror."""
    import json  # An empty script does not need it.

    try:
        mirrored = list(map(os.path.realpath, json.loads(os.environ[MIRRORS])))
    except (KeyError, ValueError, TypeError):
        return False
    return os.path.realpath(folder) in mirrored


def warn_only() -> bool:
    return os.environ.get(VARIABLE) == "warn"


def resumes() -> bool:
    return bool(os.environ.get(_RESUME))


def set_resume(resume: bool) -> None:
    """Sets it for this process and for those that it starts."""
    os.environ[_RESUME] = "1" if resume else ""


def patience() -> float:
    """Seconds that storage may be unreachable before a protected save or load raises."""
    try:
        return _seconds(float(os.environ[_PATIENCE]))
    except (KeyError, ValueError):
        from surefoot.runtime import waits  # An empty script does not need it.

        return float(waits.PATIENCE)


def set_patience(seconds: float) -> None:
    """Sets it for this process and for those that it starts."""
    os.environ[_PATIENCE] = repr(_seconds(seconds))


def _seconds(value: float) -> float:
    if isinstance(value, bool) or not hasattr(value, "__float__"):
        raise TypeError(f"patience must be a number of seconds, not {value!r}.")
    if not value >= 0:
        raise ValueError(f"patience must be 0 or more seconds, not {value!r}.")
    return float(value)


def protect_children(*, warn_only: bool) -> None:
    os.environ[VARIABLE] = "warn" if warn_only else "stop"
    paths = os.environ.get("PYTHONPATH", "")
    if _BOOT not in paths.split(os.pathsep):
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_BOOT, paths]))


def run_python(arguments: list[str], *, warn_only: bool) -> int:
    """Becomes Python. Windows has no way to, so there it waits and returns the exit status."""
    protect_children(warn_only=warn_only)
    command = [sys.executable, *arguments]
    if sys.platform != "win32":
        os.execv(sys.executable, command)
    else:
        import signal
        import subprocess

        # The console sends these to the script too, which decides what they mean.
        for number in (signal.SIGINT, signal.SIGBREAK):
            signal.signal(number, lambda *_: None)
        child = subprocess.Popen(command, close_fds=False)
        _end_with_this_process(child.pid)
        status = child.wait()
        return status - (1 << 32) if status >= 1 << 31 else status  # `exit` takes it signed.


if sys.platform == "win32":

    def _end_with_this_process(pid: int) -> None:
        """Killing the launcher must kill the script, but not what the script has started."""
        import ctypes
        from ctypes import wintypes

        extended_limits, kill_on_close, children_break_away = 9, 0x2000, 0x1000
        set_quota_and_terminate = 0x101
        kernel = ctypes.WinDLL("kernel32")
        kernel.CreateJobObjectW.restype = kernel.OpenProcess.restype = wintypes.HANDLE
        job = wintypes.HANDLE(kernel.CreateJobObjectW(None, None))
        # JOBOBJECT_EXTENDED_LIMIT_INFORMATION, whose flags follow two 64-bit times.
        limits = (wintypes.DWORD * (36 if sys.maxsize > 1 << 32 else 28))()
        limits[4] = kill_on_close | children_break_away
        kernel.SetInformationJobObject(job, extended_limits, limits, ctypes.sizeof(limits))
        process = wintypes.HANDLE(kernel.OpenProcess(set_quota_and_terminate, False, pid))
        kernel.AssignProcessToJobObject(job, process)
