"""`surefoot run --mirror`, which outlives the script, to copy its last save however it ends."""

import contextlib
import functools
import os
import signal
import subprocess
import sys
from collections.abc import Iterable

from surefoot.protection import launcher, mirror
from surefoot.runtime import clock, threads, waits
from surefoot.runtime.signals import preemptions

BEHIND = 120  # the exit status, as for a save that is still waiting


def run_python(arguments: list[str], mirrors: Iterable[tuple[str, str]], *, warn_only: bool) -> int:
    mirror.start(mirrors)
    if sys.platform == "win32":
        status = launcher.run_python(arguments, warn_only=warn_only)
    else:
        launcher.protect_children(warn_only=warn_only)
        status = _supervise([sys.executable, *arguments])
    signal.signal(signal.SIGINT, signal.default_int_handler)  # Ctrl-C now ends the waiting.
    is_up_to_date = mirror.finish()
    if sys.platform != "win32" and status < 0:
        return _die_of(-status)
    return status or (0 if is_up_to_date else BEHIND)


if sys.platform != "win32":
    _PREEMPTIONS = (signal.SIGTERM, signal.SIGUSR1)
    _TYPED = (signal.SIGINT, signal.SIGQUIT)

    def _supervise(command: list[str]) -> int:
        tie = None
        if sys.platform == "linux":  # Killing the launcher must kill the script.
            import ctypes

            set_parent_death_signal = 1
            tie = functools.partial(ctypes.CDLL(None).prctl, set_parent_death_signal, 9)
        children: list[subprocess.Popen[bytes]] = []
        early: list[int] = []

        def forward(number: int, _: object) -> None:
            if number in _PREEMPTIONS:
                mirror.preempt()
            if not children:
                early.append(number)
            elif not (number in _TYPED and _has_terminal()):  # A terminal tells the script itself.
                threads.start(functools.partial(pass_on, number), "signal", daemon=True)

        def pass_on(number: int) -> None:
            """A scheduler signals every process of a job, and the script must not get two."""
            since = clock.monotonic() - waits.MIRROR_SIGNAL_ECHO
            clock.sleep(waits.MIRROR_SIGNAL_ECHO)
            if not mirror.was_signalled(number, since):
                children[0].send_signal(number)

        for number in (*_PREEMPTIONS, *_TYPED, signal.SIGHUP, signal.SIGUSR2):
            if signal.getsignal(number) != signal.SIG_IGN:  # The script inherits `nohup`.
                signal.signal(number, forward)
        children.append(subprocess.Popen(command, close_fds=False, preexec_fn=tie))
        for each in early:
            children[0].send_signal(each)
        return children[0].wait()

    def _has_terminal() -> bool:
        for descriptor in range(3):
            with contextlib.suppress(OSError):
                return os.tcgetpgrp(descriptor) == os.getpgrp()
        return False

    def _die_of(number: int) -> int:
        """Ends as the script did."""
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # It would replace the script's own core.
        return preemptions.die_of(number)
