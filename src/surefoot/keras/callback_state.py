"""What Keras's own callbacks remember from one epoch to the next."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterable
from typing import Any

from surefoot.state.frameworks.keras.adapted_state import stock_classes

_REMEMBERED = {
    "EarlyStopping": ("wait", "stopped_epoch", "best", "best_epoch", "best_weights"),
    "ReduceLROnPlateau": ("wait", "cooldown_counter", "best"),
    "ModelCheckpoint": ("best", "_batches_seen_since_last_saving", "epochs_since_last_save"),
    "SwapEMAWeights": ("_ema_weights_in_model",),
}


def kind_of(callback: Any) -> str | None:
    """None for one that remembers nothing, or is not Keras's."""
    return next((name for name in stock_classes(callback) if name in _REMEMBERED), None)


def spare_logs(callbacks: Iterable[Any]) -> list[Any]:
    """A `CSVLogger` would empty its file before a resume is known of. Gives those changed."""
    loggers = [each for each in callbacks if "CSVLogger" in stock_classes(each) and not each.append]
    for logger in loggers:
        logger.append = True
    return loggers


def empty_logs(loggers: Iterable[Any]) -> None:
    """Undoes `spare_logs`, for a fit that starts afresh."""
    for logger in loggers:
        logger.append, logger.append_header = False, True
        if (file := getattr(logger, "csv_file", None)) and not getattr(file, "closed", False):
            file.close()
            logger.on_train_begin()


def keep_rate_once(callbacks: Iterable[Any]) -> None:
    """The rate that is saved in mid-epoch has been through that epoch's schedule already."""

    def keep(callback: Any, schedule: Any, epoch: int, rate: float) -> float:
        callback.schedule = schedule
        return rate

    for callback in callbacks:
        if "LearningRateScheduler" in stock_classes(callback):
            callback.schedule = functools.partial(keep, callback, callback.schedule)


class Memories:
    """Each callback is known by its kind and its metric, so others may come and go."""

    def __init__(self, callbacks: Iterable[Any]) -> None:
        self._callbacks: dict[str, Any] = {}
        counts = collections.Counter[str]()
        for callback in filter(kind_of, callbacks):
            name = f"{kind_of(callback)}({getattr(callback, 'monitor', '')})"
            self._callbacks[f"{name}{counts[name] or ''}"] = callback
            counts[name] += 1

    def state(self) -> dict[str, Any]:
        return {
            name: {
                attribute: _plain(getattr(callback, attribute))
                for attribute in _REMEMBERED[name.partition("(")[0]]
                if hasattr(callback, attribute)
            }
            for name, callback in self._callbacks.items()
        }

    def load(self, state: dict[str, Any]) -> None:
        for name, own in self.state().items():
            callback, saved = self._callbacks[name], state.get(name, {})
            for attribute in own.keys() & saved.keys():
                # Keras 2 has an infinity where Keras 3 has None.
                if saved[attribute] is not None:
                    setattr(callback, attribute, saved[attribute])
            if getattr(callback, "stopped_epoch", 0) and callback.wait < callback.patience:
                callback.stopped_epoch = 0  # Its patience has been raised.

    def has_swapped(self) -> bool:
        return any(getattr(each, "_ema_weights_in_model", 0) for each in self._callbacks.values())

    def has_stopped(self) -> bool:
        return any(getattr(each, "stopped_epoch", 0) for each in self._callbacks.values())


def _plain(value: Any) -> Any:
    """A score may be a backend's tensor."""
    return value if value is None or isinstance(value, (int, list)) else float(value)
