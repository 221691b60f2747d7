"""torchrun passes SIGUSR1 on to its ranks, as it does SIGTERM, before it dies of it."""

import signal
import sys
import threading
from types import ModuleType
from typing import Any

from surefoot.protection import patch
from surefoot.runtime.signals import preemptions


@patch.on_import("torch.distributed.elastic.multiprocessing.api", protects="SIGUSR1 to torchrun")
def _api(module: ModuleType) -> None:
    pass_on = module._terminate_process_handler

    def start(call: patch.Call) -> Any:
        is_main = threading.current_thread() is threading.main_thread()
        if (
            sys.platform != "win32"
            and is_main
            and signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL
        ):
            signal.signal(signal.SIGUSR1, pass_on)
        return call()

    patch.intercept(module.PContext, "start", start)


@patch.on_import("torch.distributed.launcher.api", protects="SIGUSR1 to torchrun")
def _launcher(module: ModuleType) -> None:
    signalled = module.SignalException

    def launch(call: patch.Call) -> Any:
        """A batch script tells the warning of a time limit from a failure by the exit status."""
        try:
            return call()
        except signalled as error:
            if sys.platform == "win32" or error.sigval != signal.SIGUSR1:
                raise
            sys.exit(preemptions.die_of(error.sigval))

    patch.intercept(module, "launch_agent", launch)
