"""Makes a `SaveError` that the script's own `except` clause catches too."""

import contextlib
import functools
import os
from typing import Any

from surefoot.errors import SaveError


class _Failure(SaveError):
    """Its classes are combined as errors arise, so pickle cannot find them by name."""

    def __str__(self) -> str:
        return Exception.__str__(self)  # With a filename, `OSError` would drop the message.

    def __reduce__(self) -> tuple[Any, ...]:
        return _build, (type(self).__bases__[1:], self.args, self.errno, self.filename, vars(self))


@functools.cache
def _class(kinds: tuple[type, ...]) -> type[SaveError]:
    every = dict.fromkeys((_Failure, *kinds))
    bases = tuple(k for k in every if not any(k in other.__mro__[1:] for other in every))
    return type("SaveError", bases, {"__module__": "surefoot"})


def _build(
    kinds: tuple[type, ...], args: Any, code: int | None, filename: Any, fields: dict[str, Any]
) -> SaveError:
    kind = _class(kinds)
    error = kind.__new__(kind)
    error.args, error.errno, error.filename = args, code, filename
    error.strerror = os.strerror(code) if code else None
    vars(error).update(fields)
    return error


def also(error: SaveError, own: BaseException) -> SaveError:
    """A copy of `error` that has the class and the fields of `own` as well."""
    kinds = (*_kinds(error), *_kinds(own))
    details = error.args, error.errno, error.filename or error.path
    with contextlib.suppress(TypeError):  # A few built-in classes cannot be joined to `OSError`.
        return _build(kinds, *details, vars(own) | vars(error))
    return _build(_kinds(error), *details, vars(error))


def _kinds(error: BaseException) -> tuple[type, ...]:
    return type(error).__bases__[1:] if isinstance(error, _Failure) else (type(error),)
