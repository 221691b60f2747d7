"""Makes an error of Surefoot's that the script's own `except` clause catches too."""

from __future__ import annotations

import contextlib
import functools
import os
from typing import Any, TypeVar, cast

from surefoot.errors import SurefootError

E = TypeVar("E", bound=SurefootError)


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
