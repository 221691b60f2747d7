"""`surefoot ls`"""

import math
import time
from typing import TYPE_CHECKING, Annotated

import typer

from surefoot._text import byte_size, counted
from surefoot.cli import output

if TYPE_CHECKING:
    from surefoot.commands.listing import Row


def ls(path: Annotated[str, typer.Argument(metavar="PATH")], as_json: output.Json = False) -> None:
    """List a folder's checkpoints, and why each is kept."""
    from surefoot.commands.listing import list_path

    listing = list_path(path)
    if as_json:
        output.print_json(listing)
    elif listing.checkpoints:
        _print_checkpoints(listing.checkpoints)
    elif listing.record_files:
        rows = [[name, byte_size(size)] for name, size in listing.record_files.items()]
        output.table(["record file", ">size"], rows)
    else:
        below = f" Folders in it: {', '.join(listing.folders)}" if listing.folders else ""
        output.say(f"There are no checkpoints in {listing.path}.{below}")
    for note in () if as_json else listing.notes:
        output.say(note, "note")
    output.finish(listing.problems, as_json=as_json)


def _print_checkpoints(rows: list["Row"]) -> None:
    metrics = list(dict.fromkeys(name for row in rows for name in row.metrics))
    known = dict.fromkeys(row.history for row in rows if row.history or not row.problem)
    histories = {history: str(number) for number, history in enumerate(known, 1)}
    now = time.time()
    output.table(
        [">step", ">age", ">size", *(f">{name}" for name in metrics), "kept", ">history", "name"],
        [
            [
                str(row.step),
                _age(now - row.time),
                byte_size(row.bytes),
                *(output.number(row.metrics.get(name)) for name in metrics),
                ", ".join(row.kept),
                histories.get(row.history, "") if len(histories) > 1 else "",
                row.name,
            ]
            for row in rows
        ],
    )
    output.say()
    margin = max((len(output.spelt(name)) for name in metrics), default=0)
    room = min(60, max(8, (output.width() or 120) - margin - 30))
    for name in metrics if len(rows) > 1 else ():
        values = [row.metrics.get(name, math.nan) for row in rows]
        given = [output.number(row.metrics[name]) for row in rows if name in row.metrics]
        line = output.sparkline(values, room)
        output.say(f"{output.spelt(name):{margin}}  {line}  {given[0]} to {given[-1]}")
    unfinished = sum("unfinished" in row.kept for row in rows)
    total = counted(len(rows) - unfinished, "checkpoint")
    total += f" and {counted(unfinished, 'unfinished save')}" * bool(unfinished)
    output.say(f"{total}, {byte_size(sum(row.bytes for row in rows))}")


def _age(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f} {unit}"
    return f"{max(0, seconds):.0f} s"
