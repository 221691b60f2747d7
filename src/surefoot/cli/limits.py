"""How much of a long report is printed."""

import collections
from collections.abc import Iterable
from typing import Annotated

import typer

from surefoot.cli import output

# Other libraries' files and folders may hold thousands of each. `--all` lifts these limits.
MOST_FILES, MOST_TENSORS, MOST_VALUES = 30, 300, 40
All = Annotated[bool, typer.Option("--all", help="Print every row of a long report.")]


def say_hidden(count: int) -> None:
    if count:
        output.say(f"... and {count:,} more, which --all prints.")


def outermost(names: Iterable[str], most: "int | None") -> list[str]:
    """`most` of them: from each top branch in turn, its least deeply nested."""
    turns, taken = {}, collections.Counter[str]()
    for name in sorted(names, key=lambda name: name.count("/")):
        top = name.partition("/")[0]
        taken[top] += 1
        turns[name] = taken[top]
    return sorted(turns, key=turns.__getitem__)[:most]
