"""Where in a state a value is: for its tensor's name, for messages, and to catch cycles."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from surefoot.errors import SurefootError
from surefoot.runtime.wording import printable, quoted

MAX_DEPTH = 64


class UnsupportedError(SurefootError, TypeError):
    """The state holds something that a checkpoint cannot."""


class Refusal(Exception):
    """Says why a value cannot be saved, from code that does not know where the value is."""

    def __init__(self, reason: str, remedy: str = "") -> None:
        super().__init__(reason)
        self.reason, self.remedy = reason, remedy


class Place(NamedTuple):
    keys: tuple[Any, ...] = ()
    ancestors: tuple[int, ...] = ()

    def child(self, key: Any) -> "Place":
        # This is twice as fast as calling `Place`.
        return tuple.__new__(Place, ((*self.keys, key), self.ancestors))

    def inside(self, value: Any) -> "Place":
        if id(value) in self.ancestors:
            raise self.unsupported(Refusal("contains itself.", "Break the cycle."))
        if len(self.ancestors) >= MAX_DEPTH:
            refusal = Refusal(f"is nested more than {MAX_DEPTH} deep.", "Flatten the state.")
            raise self.unsupported(refusal)
        return Place(self.keys, (*self.ancestors, id(value)))

    def unsupported(self, refusal: Refusal) -> UnsupportedError:
        reason = f"Cannot checkpoint {self}: it {refusal.reason}"
        return UnsupportedError(reason, remedy=refusal.remedy)

    @contextlib.contextmanager
    def named_in_refusals(self) -> Iterator[None]:
        try:
            yield
        except Refusal as refusal:
            raise self.unsupported(refusal) from None

    @property
    def path(self) -> str:
        return "/".join([key if type(key) is str else _spell(key) for key in self.keys])

    @property
    def tensor_name(self) -> str:
        """Never empty, and free of NULs and lone surrogates."""
        path = self.path or "value"
        return path if path.isprintable() else printable(path)

    def __str__(self) -> str:
        return quoted(self.path) if self.keys else "the state"


def _spell(key: Any) -> str:
    try:
        return key.decode("utf-8", "backslashreplace") if isinstance(key, bytes) else str(key)
    except ValueError:  # Python refuses to print an integer of thousands of digits.
        return "?"
