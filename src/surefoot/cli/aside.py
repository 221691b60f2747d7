"""The table of what protection has set aside, which `ls` and `doctor` print."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from surefoot.cli import output
from surefoot.cli.limits import say_hidden
from surefoot.runtime.wording import byte_size, counted

if TYPE_CHECKING:
    from surefoot.commands.aside import Aside


def print_aside(items: Sequence[Aside], most: int | None = None) -> None:
    if not items:
        return
    size = byte_size(sum(item.bytes for item in items))
    output.say()
    output.say(f"Set aside: {counted(len(items), 'item')}, {size}. Only `prune --aside` clears it.")
    rows = [[item.path, item.kind, byte_size(item.bytes)] for item in items[:most]]
    output.table(["path", "kind", ">size"], rows)
    say_hidden(len(items) - len(rows))
