"""The `surefoot` logger, which every warning goes to."""

import logging


class _Audible(logging.LoggerAdapter):  # type: ignore[type-arg]
    def isEnabledFor(self, level: int) -> bool:
        # By default `logging.config` disables every logger that it does not name, which would
        # hide a failed save. A level, a filter or a handler still silences this one.
        self.logger.disabled = False
        return super().isEnabledFor(level)


log = _Audible(logging.getLogger("surefoot"))
