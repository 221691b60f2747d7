"""Explains a failed save, by an error that the script's own `except` clause catches too."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

from surefoot._text import byte_size, cause, quoted, remedy
from surefoot.errors import SaveError, SurefootError
from surefoot.protection.session import session
from surefoot.storage import retry, staging
from surefoot.storage.staging import Stage

E = TypeVar("E", bound=SurefootError)

_NEARLY_FULL = 1 << 20
_FULL_WORDS = ("No space left", "not enough space", "Disk full", "quota exceeded")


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
    """The error of a library that wrote in place, as a `SaveError`, if the storage caused it.

    `earlier` is the error that the script was handling when the save began.
    """
    if is_full(error, session.disk.child(folder).free_space()):
        close_files_of(error, earlier)
        return also(refusal(folder, OSError(errno.ENOSPC, "The disk is full")), error)
    if isinstance(error, SurefootError) or not isinstance(error, OSError):
        return None
    return refusal(folder, error) if retry.is_passing(error) else None


def close_files_of(error: BaseException | None, earlier: BaseException | None) -> None:
    """The frames of a saver that failed still hold its half-written file."""
    import traceback

    while error and error is not earlier:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def is_full(error: BaseException, free: int | None) -> bool:
    """Savers wrap the system's error in their own, and PyTorch leaves its cause out."""
    if isinstance(error, SurefootError) or not isinstance(error, Exception):
        return False
    little = free is not None and free < _NEARLY_FULL and isinstance(error, (OSError, RuntimeError))
    return retry.is_full(error) or little or any(words in str(error) for words in _FULL_WORDS)


def refusal(path: str, error: OSError, kept: Stage | None = None) -> SaveError:
    free = session.disk.child(os.path.dirname(path)).free_space()
    # An inner saver's path leads through the outer one's stage.
    path = os.sep.join(part for part in path.split(os.sep) if not staging.NAME.fullmatch(part))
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
