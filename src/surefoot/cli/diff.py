"""`surefoot diff`: its arguments and its report."""

import math
from typing import TYPE_CHECKING, Annotated

import typer

from surefoot.cli import output
from surefoot.cli.limits import MOST_TENSORS, MOST_VALUES, All, outermost, say_hidden
from surefoot.cli.show import say_nan
from surefoot.runtime.wording import counted

if TYPE_CHECKING:
    from surefoot.commands.diff import Change


def diff(
    first: Annotated[str, typer.Argument(metavar="A")],
    second: Annotated[str, typer.Argument(metavar="B")],
    everything: All = False,
    as_json: output.Json = False,
) -> None:
    """Compare two checkpoints, tensor by tensor.

    A folder stands for its newest checkpoint. The status is 1 if they differ.
    """
    from surefoot.commands.contents import short_names
    from surefoot.commands.diff import compare

    with output.progress() as progress:
        found = compare(first, second, progress)
    if as_json:
        output.print_json(found)
    else:
        output.say(found.first, "A")
        output.say(found.second, "B")
        short = short_names({each.name for group in (found.tensors, found.nan) for each in group})
        is_whole = everything or not any(found.formats)
        tensors = found.tensors[: None if is_whole else MOST_TENSORS]
        rows = [[short[change.name], *_cells(change)] for change in tensors]
        shown = set(outermost((v.name for v in found.values), None if is_whole else MOST_VALUES))
        for name, change, before, after in (v for v in found.values if v.name in shown):
            sides = [before] * (change != "added") + [after] * (change != "removed")
            rows.append([name, change, " -> ".join(map(output.brief, sides)), "", "", ""])
        output.table(["name", "change", "what", ">differing", ">largest", ">relative"], rows)
        differences = len(found.tensors) + len(found.values)
        say_hidden(differences - len(rows))
        for note in found.notes:
            output.say(note, "note")
        say_nan([short[each.name] for each in found.nan if each.first], " of A")
        say_nan([short[each.name] for each in found.nan if each.second], " of B")
        same = f"{counted(found.same, 'tensor')} the same"
        output.say(f"{counted(differences, 'difference')}, {same}.")
    raise typer.Exit(bool(found.tensors or found.values))


def _cells(change: "Change") -> list[str]:
    sides = dict.fromkeys(filter(None, (change.before, change.after)))
    what = " -> ".join(f"{dtype} {output.shape(shape)}" for dtype, shape in sides)
    share = ""
    if change.elements is not None and change.before:
        share = f"{change.elements:,} of {math.prod(change.before.shape):,}"
    figures = map(output.number, (change.largest, change.relative))
    return [change.change, what, share, *figures]
