"""`surefoot diff`"""

import math
from typing import TYPE_CHECKING, Annotated

import typer

from surefoot._text import counted
from surefoot.cli import output

if TYPE_CHECKING:
    from surefoot.commands.comparing import Change


def diff(
    first: Annotated[str, typer.Argument(metavar="A")],
    second: Annotated[str, typer.Argument(metavar="B")],
    as_json: output.Json = False,
) -> None:
    """Compare two checkpoints, tensor by tensor.

    A folder stands for its newest checkpoint. The status is 1 if they differ.
    """
    from surefoot.commands.comparing import compare
    from surefoot.commands.naming import short_names

    with output.progress() as progress:
        found = compare(first, second, progress)
    if as_json:
        output.print_json(found)
    else:
        output.say(found.first, "A")
        output.say(found.second, "B")
        short = short_names([change.name for change in found.tensors])
        rows = [[short[change.name], *_cells(change)] for change in found.tensors]
        for name, change, before, after in found.values:
            sides = [before] * (change != "added") + [after] * (change != "removed")
            rows.append([name, change, " -> ".join(map(output.brief, sides)), "", "", ""])
        output.table(["name", "change", "what", ">differing", ">largest", ">relative"], rows)
        same = f"{counted(found.same, 'tensor')} the same"
        output.say(f"{counted(len(rows), 'difference')}, {same}.")
    raise typer.Exit(bool(found.tensors or found.values))


def _cells(change: "Change") -> list[str]:
    sides = dict.fromkeys(filter(None, (change.before, change.after)))
    what = " -> ".join(f"{dtype} {output.shape(shape)}" for dtype, shape in sides)
    share = ""
    if change.elements is not None and change.before:
        share = f"{change.elements:,} of {math.prod(change.before.shape):,}"
    figures = map(output.number, (change.largest, change.relative))
    return [change.change, what, share, *figures]
