"""Makes the process exit non-zero if it ends with lost work that its code never heard of."""

import atexit
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

_unsettled: set[object] = set()
_ended_children: set[int] = set()
_finalizers: set[tuple[int, Callable[[], None]]] = set()


def shutting_down() -> bool:
    """True once the main script has ended, after which nothing waits for a new thread."""
    # Ctrl-C inside `main_thread().is_alive()` would mark the main thread as ended, for good.
    return bool(threading._SHUTTING_DOWN)  # type: ignore[attr-defined]


def is_ending() -> bool:
    """Like `shutting_down`, and also true in a child of `multiprocessing` whose work is done."""
    return shutting_down() or os.getpid() in _ended_children


def at_child_exit(work: Callable[[], None], priority: int = 0) -> None:
    """A forked child of `multiprocessing` never runs `atexit`, so this gives it a finalizer.

    Asking twice changes nothing. The lowest priority runs last, and all run after the script's own.
    """
    multiprocessing, key = sys.modules.get("multiprocessing"), (os.getpid(), work)
    if key not in _finalizers and multiprocessing and multiprocessing.parent_process():
        from multiprocessing.util import Finalize

        _finalizers.add(key)
        Finalize(None, work, exitpriority=priority - 999)


def owe(key: object) -> None:
    """Unless `settle(key)` follows, the process exits non-zero. The caller logs the reason."""
    _unsettled.add(key)
    at_child_exit(_end_child, priority=-1)  # Other finalizers may yet settle what is owed.
    if shutting_down():
        _arm()


def settle(key: object) -> None:
    _unsettled.discard(key)


class _FailsLastFlush:
    """Stands in for `sys.stderr`.

    An exception in `atexit` still exits 0, and `os._exit` would skip the user's own clean-up.
    But Python exits 120 if its last flush of a standard stream fails.
    """

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def flush(self) -> None:
        if self._stream is not None:
            self._stream.flush()
        if _unsettled and sys.is_finalizing():
            raise OSError("work was lost")


@atexit.register
def _arm() -> None:
    if not isinstance(sys.stderr, _FailsLastFlush) and _unsettled:
        sys.stderr = _FailsLastFlush(sys.stderr)


def _end_child() -> None:
    """A child of `multiprocessing` may leave through `os._exit`, with no last flush."""
    _ended_children.add(os.getpid())
    for name in ("surefoot-save", "surefoot-mirror"):
        for thread in threading.enumerate():
            if thread.name == name:
                thread.join()
    if _unsettled:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()
        os._exit(120)


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_unsettled.clear)
