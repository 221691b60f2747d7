"""Keeps Python's garbage collector out of work that makes many objects, and soon drops them.

With a framework imported, one full collection takes longer than saving 5,000 tensors does.
"""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    try:
        # If another thread has paused it, that one may resume it at any instant, for good.
        if was_enabled:
            gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()
