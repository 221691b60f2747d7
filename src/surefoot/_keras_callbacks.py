"""What Keras's own callbacks remember from one epoch to the next."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from typing import Any

from surefoot._logging import log
from surefoot._text import quoted
from surefoot.state.frameworks.keras_adapted import stock_classes

_REMEMBERED = {
    "EarlyStopping": ("wait", "stopped_epoch", "best", "best_epoch", "best_weights"),
    "ReduceLROnPlateau": ("wait", "cooldown_counter", "best"),
    "ModelCheckpoint": ("best", "_batches_seen_since_last_saving", "epochs_since_last_save"),
    "SwapEMAWeights": ("_ema_weights_in_model",),
}


def kind_of(callback: Any) -> str | None:
    """None for one that remembers nothing, or is not Keras's."""
    return next((name for name in stock_classes(callback) if name in _REMEMBERED), None)


def warn_of_logs(callbacks: Iterable[Any]) -> None:
    """By the time that a resume is known of, the file has been emptied. So every fit warns."""
    for callback in callbacks:
        if "CSVLogger" in stock_classes(callback) and not callback.append:
            log.warning(
                "CSVLogger empties %s whenever fit begins, so a resume loses the earlier epochs' "
                "rows. Give it append=True.",
                quoted(callback.filename),
            )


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
