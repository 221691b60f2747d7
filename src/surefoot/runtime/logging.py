"""The `surefoot` logger, which every warning goes to."""

import functools
import logging
from typing import Any

from surefoot.runtime import threads, waits


class _Logger(logging.LoggerAdapter):  # type: ignore[type-arg]
    def isEnabledFor(self, level: int) -> bool:
        # By default `logging.config` disables every logger that it does not name, which would
        # hide a failed save. A level, a filter or a handler still silences this one.
        self.logger.disabled = False
        return super().isEnabledFor(level)

    def log(self, level: int, msg: object, *args: object, **options: Any) -> None:
        write = functools.partial(super().log, level, msg, *args, stacklevel=2, **options)
        # A signal handler may be waiting for this thread, having interrupted the script while it
        # held a lock of `logging`. Another thread waits for that lock, so that this one can go on.
        if threads.in_task() and (task := threads.start(write, "log")):
            task.join(waits.LOG_LOCK)
        else:
            write()


log = _Logger(logging.getLogger("surefoot"), {})
