"""How a checkpoint is to be fitted to a target: the `strict` and `rename` of the public calls."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Union

Rename = Union[Mapping[str, str], Callable[[str], str]]


@dataclass(frozen=True)
class Options:
    """Checked when made, so that a bad argument is refused before there is anything to load."""

    strict: bool = True
    rename: Rename | None = None

    def __post_init__(self) -> None:
        if self.strict not in (True, False):
            raise TypeError(f"strict must be True or False, not {self.strict!r}.")
        rename = self.rename
        if isinstance(rename, Mapping):
            is_valid = all(isinstance(text, str) for pair in rename.items() for text in pair)
        else:
            is_valid = rename is None or callable(rename)
        if not is_valid:
            raise TypeError(
                "rename must map the start of a saved name to another, like {'module.': ''}, or "
                f"be a function from name to name, not {rename!r}."
            )


EXACT = Options()
