"""Keeps Python's garbage collector out of work that makes many objects, and soon drops them.

With a framework imported, one full collection takes longer than saving 5,000 tensors does.
"""

import contextlib
import gc
import os
from collections.abc import Iterator

_pauses: set[object] = set()


@contextlib.contextmanager
def paused() -> Iterator[None]:
    was_enabled, pause = gc.isenabled(), object()
    try:
        # If another thread has paused it, that one may resume it at any instant, for good.
        if was_enabled:
            _pauses.add(pause)
            gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()
            _pauses.discard(pause)


def _after_fork_in_child() -> None:
    """The thread that would have ended the pause does not exist there."""
    if _pauses:
        _pauses.clear()
        gc.enable()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
