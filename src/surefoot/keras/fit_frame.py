"""Finds the call of `fit` that a callback is inside, on this thread's stack."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Mapping
from typing import Any


def listing_of(callback: object) -> Any:
    """The `CallbackList` that has the callback, of a `fit` that this thread is inside."""
    return fit_locals(callback).get("callbacks")


def fit_locals(callback: object) -> Mapping[str, Any]:
    """The variables of that `fit`. Keras hands a callback neither the others nor the data."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "fit":
            listing = frame.f_locals.get("callbacks")
            if any(each is callback for each in getattr(listing, "callbacks", ())):
                return frame.f_locals
    return {}


def is_fitting(callback: object) -> bool:
    return listing_of(callback) is not None
