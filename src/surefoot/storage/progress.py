"""Lets one thread see whether another's calls to storage still return, and abandon that thread."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

T = TypeVar("T")

# A flush shows no progress until it ends, so it is given the time that it would take at this rate.
_SLOWEST_FLUSH = 10e6  # bytes a second


class AbandonedError(BaseException):
    """Ends work that has woken from a hang, and that nobody waits for any longer."""


class Progress:
    def __init__(self) -> None:
        self.calls = 0
        self.allowance = 0.0  # seconds for which a healthy call that is under way may be silent
        self.is_abandoned = False


current: contextvars.ContextVar[Progress | None] = contextvars.ContextVar("progress", default=None)


# Where this is set, it makes each call to a disk on a thread that can be abandoned.
relay: contextvars.ContextVar[Callable[[Callable[[], Any]], Any] | None] = contextvars.ContextVar(
    "relay", default=None
)


def call(work: Callable[[], T], size: int = 0) -> T:
    """Makes one call to a disk, which may have to move `size` bytes before it returns."""

    def sized() -> T:
        with transferring(size):
            return work()

    note()
    chosen = sized if size else work
    return cast(T, through(chosen)) if (through := relay.get()) else chosen()


def note() -> None:
    """Says that the calling thread is not hung. The stores do, with every call."""
    if progress := current.get():
        progress.calls += 1


def proceed() -> None:
    """Like `note`, but raises in abandoned work, which may clean up and do nothing else."""
    if progress := current.get():
        progress.calls += 1
        if progress.is_abandoned:
            raise AbandonedError


@contextlib.contextmanager
def transferring(size: int) -> Iterator[None]:
    """Goes around one call that may have to move `size` bytes before it returns."""
    progress = current.get() or Progress()
    progress.allowance += size / _SLOWEST_FLUSH
    try:
        yield
    finally:
        progress.calls += 1
        progress.allowance -= size / _SLOWEST_FLUSH
