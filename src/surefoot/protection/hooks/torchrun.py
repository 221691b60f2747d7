"""torchrun passes SIGUSR1 on to its ranks, as it does SIGTERM, instead of dying of it."""

import signal
import sys
import threading
from types import ModuleType
from typing import Any

from surefoot.protection import patching


@patching.on_import("torch.distributed.elastic.multiprocessing.api", protects="SIGUSR1 to torchrun")
def _api(module: ModuleType) -> None:
    pass_on = module._terminate_process_handler

    def start(call: patching.Call) -> Any:
        is_main = threading.current_thread() is threading.main_thread()
        if (
            sys.platform != "win32"
            and is_main
            and signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL
        ):
            signal.signal(signal.SIGUSR1, pass_on)
        return call()

    patching.intercept(module.PContext, "start", start)
