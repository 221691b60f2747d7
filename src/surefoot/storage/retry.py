"""The one retry policy: which errors pass, which last, which mean absence, and how long to wait."""

from __future__ import annotations

import errno
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from surefoot.runtime import clock, waits

T = TypeVar("T")


_PASSING = {
    *(errno.EIO, errno.EAGAIN, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN),
    *(errno.ECONNABORTED, errno.ECONNREFUSED, errno.ECONNRESET),
    *(errno.EHOSTDOWN, errno.EHOSTUNREACH),
}
# Windows' codes for a drive or share that is lost. Python reports 15, 53 and 67 as ENOENT.
_LOST_DRIVE = {15, 21, 53, 55, 59, 64, 67, 121, 1167, 1231}
_INVALID_NAME = 123
_REFUSALS = {
    *(errno.EACCES, errno.EPERM, errno.ENOSYS),
    *(errno.EINVAL, errno.ELOOP, errno.ENAMETOOLONG, errno.EILSEQ),
}


def origin(error: OSError) -> OSError:
    """The store's own error that one of Surefoot's explains, or else the error itself."""
    return error.__cause__ if isinstance(error.__cause__, OSError) else error


def is_passing(error: OSError) -> bool:
    """Whether the storage failed to answer, and may well answer the same call later."""
    return error.errno in _PASSING or getattr(error, "winerror", None) in _LOST_DRIVE


def may_be_held(error: OSError) -> bool:
    """Whether another process may be the cause. SMB mounts on Linux report holders too."""
    return error.errno in (errno.EACCES, errno.EBUSY, errno.ETXTBSY) and not is_passing(error)


def may_hold_open_files(error: OSError) -> bool:
    """Whether a folder would not go as on NFS and SMB, where a file in it is still open."""
    return error.errno in (errno.EBUSY, errno.ENOTEMPTY)


def is_absent(error: OSError) -> bool:
    """Also true of a path that leads through a file, or whose name Windows cannot have."""
    if getattr(error, "winerror", None) == _INVALID_NAME:
        return True
    return isinstance(error, (FileNotFoundError, NotADirectoryError)) and not is_passing(error)


def is_refusal(error: OSError) -> bool:
    """Whether the storage did answer, and will not let anyone use that path."""
    return error.errno in _REFUSALS and not is_passing(error)


def is_full(error: BaseException) -> bool:
    return getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)


def attempts(seconds: float = math.inf, polls: tuple[float, float] | None = None) -> Iterator[None]:
    """Yields at once, and then after ever longer pauses, for the last time after `seconds`."""
    pause, longest = polls or waits.CALL_POLLS
    deadline = clock.monotonic() + seconds
    yield
    while (left := deadline - clock.monotonic()) > 0:
        clock.sleep(min(pause, left))
        pause = min(pause * 1.6, longest)
        yield


def briefly(call: Callable[[], T]) -> T:
    """Repeats one call to the storage while a holder or a passing error makes it fail."""
    for _ in attempts(waits.CALL):
        try:
            return call()
        except OSError as error:
            if not (may_be_held(error) or is_passing(error)):
                raise
            failure = error
    raise failure


def again(
    work: Callable[[], T],
    when: type[Exception] = OSError,
    *,
    pauses: Sequence[float] | None = None,
) -> T:
    """Tries a whole operation once more after each pause, if it raises `when`."""
    for pause in waits.OPERATION_PAUSES if pauses is None else pauses:
        try:
            return work()
        except when:
            clock.sleep(pause)
    return work()
