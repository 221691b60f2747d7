"""Tells a failure of storage from an error of the script's own, and explains a failed save.

The explanation is an error that the script's own `except` clause catches too.

A saver runs the script's code too, so its error is one of storage only if it has a file system's
code and names no file elsewhere, or if the storage fails when it is then tried. A fault that is
over by then, from a library that hides its code as PyTorch does, is therefore raised as it is.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

from surefoot.errors import SaveError, SurefootError
from surefoot.protection import disposal
from surefoot.protection.session import session
from surefoot.runtime.wording import byte_size, cause, quoted, remedy
from surefoot.storage import outages, private_names, retry
from surefoot.storage.staging import Stage

E = TypeVar("E", bound=SurefootError)

_NEARLY_FULL = 1 << 20
# A script's own sockets fail with these, and so does a share, whose errors as a rule name a file.
_OF_SOCKETS = (ConnectionError, TimeoutError, BlockingIOError)
_NO_HOST = (errno.EHOSTDOWN, errno.EHOSTUNREACH)
# These libraries write from native code, and report its errors by classes of their own.
_NATIVE_WRITERS = ("safetensors", "tensorflow", "xgboost")


class _Failure(SurefootError):
    """Its classes are combined as errors arise, so pickle cannot find them by name."""

    def __str__(self) -> str:
        return Exception.__str__(self)  # With a filename, `OSError` would drop the message.

    def __reduce__(self) -> tuple[Any, ...]:
        return _build, (_kinds(self), *_details(self), vars(self))


@functools.cache
def _class(kinds: tuple[type, ...]) -> type[SurefootError]:
    every = dict.fromkeys((_Failure, *kinds))
    bases = tuple(k for k in every if not any(k in other.__mro__[1:] for other in every))
    return type(kinds[0].__name__, bases, {"__module__": "surefoot"})


def _build(
    kinds: tuple[type, ...], args: Any, code: int | None, filename: Any, fields: dict[str, Any]
) -> SurefootError:
    kind = _class(kinds)
    error: Any = (OSError if issubclass(kind, OSError) else Exception).__new__(kind)
    error.args = args
    if isinstance(error, OSError):
        error.errno, error.filename = code, filename
        error.strerror = os.strerror(code) if code else None
    vars(error).update(fields)
    return cast(SurefootError, error)


def also(error: E, own: BaseException) -> E:
    """A copy of `error` that has the class and the fields of `own` as well."""
    kinds = (*_kinds(error), *_kinds(own))
    with contextlib.suppress(TypeError):  # A few built-in classes cannot be joined to others.
        return cast(E, _build(kinds, *_details(error), vars(own) | vars(error)))
    return cast(E, _build(_kinds(error), *_details(error), vars(error)))


def _details(error: SurefootError) -> tuple[Any, int | None, Any]:
    return error.args, getattr(error, "errno", None), getattr(error, "filename", None) or error.path


def _kinds(error: BaseException) -> tuple[type, ...]:
    return type(error).__bases__[1:] if isinstance(error, _Failure) else (type(error),)


def is_forbidden(error: OSError) -> bool:
    """Whether the storage has answered, and the saver would do no harm by trying for itself."""
    return retry.is_refusal(error) or retry.is_absent(error) or error.errno == errno.EROFS


@contextlib.contextmanager
def failing_as(own: Callable[[SaveError], Exception] | None) -> Iterator[None]:
    """For a library that reports a storage's errors as something other than `OSError`."""
    try:
        yield
    except SaveError as error:
        if own is None or isinstance(error, type(usual := own(error))):
            raise
        raise also(error, usual).with_traceback(error.__traceback__) from error.__cause__


def storage_failure(
    folder: str, error: BaseException, earlier: BaseException | None
) -> SaveError | None:
    """The error of a library that wrote in `folder`, as a `SaveError`, if the storage caused it.

    `earlier` is the error that the script was handling when the save began.
    """
    return save_failure(folder, folder, error, earlier)


def save_failure(
    path: str, folder: str, error: BaseException, earlier: BaseException | None
) -> SaveError | None:
    """Like `storage_failure`, for a save to `path` that was being written in `folder`."""
    if not (fault := fault_behind(error, folder, writing=True)):
        return None
    if retry.is_full(fault):
        close_files_of(error, earlier)
        fault = OSError(fault.errno, "The disk is full")
    return also(refusal(path, fault), error)


def fault_behind(error: BaseException, folder: str, *, writing: bool) -> OSError | None:
    """The outage or the full disk, at `folder`, that made a library's call fail.

    A saver runs the script's code too, which may raise anything, in any words. So the evidence is
    a code that the error carries, or else a fault that the storage shows when it is tried.
    """
    if isinstance(error, SurefootError) or not isinstance(error, Exception):
        return None
    reported = list(filter(None, map(_system_error, outages.chain(error))))
    faults = [each for each in reported if retry.is_passing(each) or retry.is_full(each)]
    if fault := next((each for each in faults if _may_concern(each, folder)), None):
        return fault
    if isinstance(error, OSError) and error.errno and not faults:
        return None  # The storage has answered, if it was the storage at all.
    if not session.disk.answers(folder):
        return OSError(errno.ENOTCONN, f"The storage of {quoted(folder)} does not answer")
    is_native = type(error).__module__.startswith(_NATIVE_WRITERS)
    may_be_of_a_write = is_native or isinstance(error, (OSError, RuntimeError))
    return _fault_in_writing(folder) if writing and may_be_of_a_write else None


def _system_error(error: BaseException) -> OSError | None:
    """These two libraries delete what they wrote, so that a disk that was full has room again."""
    kind = type(error)
    if kind.__module__.startswith("tensorflow") and kind.__name__ == "ResourceExhaustedError":
        return OSError(errno.ENOSPC, "The disk is full")
    if kind.__name__ == "SafetensorError" and (code := re.search(r"os error (\d+)", str(error))):
        # Its class has no field for the system's code, which Rust appends in this form.
        return OSError(int(code[1]), str(error), None, int(code[1]))
    return error if isinstance(error, OSError) else None


def _may_concern(fault: OSError, folder: str) -> bool:
    if isinstance(fault.filename, (str, bytes, os.PathLike)):
        return os.path.join(folder, "") in os.path.join(
            os.path.abspath(os.fsdecode(fault.filename)), ""
        )
    return not (isinstance(fault, _OF_SOCKETS) or fault.errno in _NO_HOST)


def _fault_in_writing(folder: str) -> OSError | None:
    disk = session.disk
    if (free := disk.child(folder).free_space()) is not None and free < _NEARLY_FULL:
        return OSError(errno.ENOSPC, "The disk is full")
    try:
        if disk.is_folder(folder):
            with disk.create(probe := disk.join(folder, private_names.leftover_name())) as sink:
                sink.write(b"\0")
            disposal.delete_own(probe)
    except OSError as error:
        return error if retry.is_passing(error) or retry.is_full(error) else None
    return None


def close_files_of(error: BaseException | None, earlier: BaseException | None) -> None:
    """The frames of a saver that failed still hold its half-written file."""
    import traceback

    while error and error is not earlier:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def refusal(path: str, error: OSError, kept: Stage | None = None) -> SaveError:
    free = session.disk.child(os.path.dirname(path)).free_space()
    # An inner saver's path leads through the outer one's stage.
    path = os.sep.join(
        part for part in path.split(os.sep) if not private_names.STAGE.fullmatch(part)
    )
    advice = remedy(error, "Check the folder's permissions and its disk, or choose another path.")
    if retry.is_full(error):
        room = "" if free is None else f" ({byte_size(free)} free)"
        advice = f"A save needs room beside the one it replaces{room}; free some space."
    outcome = "Earlier saves are untouched."
    if kept:
        outcome = f"It is whole in {quoted(kept.files)}, and will be tried again; leave that there."
    reason = f"Cannot save {quoted(path)}: {cause(error)}. {outcome}"
    refused = SaveError(reason, path=path, remedy=advice)
    refused.errno = error.errno
    return also(refused, error)


@contextlib.contextmanager
def as_save_error(path: str) -> Iterator[None]:
    try:
        yield
    except SaveError:
        raise
    except OSError as error:
        raise refusal(path, error) from error
