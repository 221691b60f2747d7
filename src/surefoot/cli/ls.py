"""`surefoot ls`: its arguments and its report."""

import math
from typing import TYPE_CHECKING, Annotated

import typer

from surefoot.cli import output
from surefoot.cli.aside import print_aside
from surefoot.cli.limits import MOST_FILES, All, say_hidden
from surefoot.runtime import clock
from surefoot.runtime.wording import byte_size, counted, some

if TYPE_CHECKING:
    from surefoot.commands.ls import Row


def ls(
    path: Annotated[str, typer.Argument(metavar="PATH")],
    everything: All = False,
    as_json: output.Json = False,
) -> None:
    """List a folder's checkpoints, and why each is kept."""
    from surefoot.commands.ls import list_path

    listing = list_path(path)
    if as_json:
        output.print_json(listing)
        output.finish(listing.problems, as_json=True)
        return
    most = None if everything else MOST_FILES
    if listing.checkpoints:
        _print_checkpoints(listing.checkpoints, most)
    if listing.others:
        if listing.checkpoints:
            output.say()
            output.say("Beside them:")
        _print_checkpoints(listing.others, most)
    rows = [[name, byte_size(size)] for name, size in listing.record_files.items()]
    if rows and (listing.checkpoints or listing.others):
        output.say()
    output.table(["record file", ">size"], rows)
    if listing.unknown:
        output.say(f"Of no format that Surefoot knows: {some(listing.unknown, 10)}.", "note")
    elif not (listing.checkpoints or listing.others or rows):
        below = f" Folders in it: {', '.join(listing.folders)}" if listing.folders else ""
        output.say(f"There are no checkpoints in {listing.path}.{below}")
    print_aside(listing.aside, most)
    if listing.mirror:
        output.say(listing.mirror, "mirror", wrap=False)
    for note in listing.notes:
        output.say(note, "note")
    output.finish(listing.problems, as_json=False)


def _print_checkpoints(rows: "list[Row]", most: "int | None") -> None:
    """Of other libraries' whole checkpoints, it prints only the last `most`."""
    foreign = [row.path for row in rows if row.format and not row.problem]
    hidden = set(foreign[:-most] if most else ())
    metrics = list(dict.fromkeys(name for row in rows for name in row.metrics))
    known = dict.fromkeys(row.history for row in rows if row.history or not row.problem)
    histories = {history: str(number) for number, history in enumerate(known, 1)}
    now, titles = clock.now(), [f">{name}" for name in metrics]
    output.table(
        [">step", ">age", ">size", *titles, "format", "kept", "mirrored", ">history", "name"],
        [
            [
                "" if row.step is None else str(row.step),
                _age(now - row.time),
                byte_size(row.bytes),
                *(output.number(row.metrics.get(name)) for name in metrics),
                row.format or "",
                ", ".join(row.kept),
                {True: "yes", False: "no", None: ""}[row.mirrored],
                histories.get(row.history, "") if len(histories) > 1 else "",
                row.name,
            ]
            for row in rows
            if row.path not in hidden
        ],
    )
    say_hidden(len(hidden))
    output.say()
    margin = max((len(output.escaped(name)) for name in metrics), default=0)
    room = min(60, max(8, (output.width() or 120) - margin - 30))
    for name in metrics if len(rows) > 1 else ():
        values = [row.metrics.get(name, math.nan) for row in rows]
        given = [output.number(row.metrics[name]) for row in rows if name in row.metrics]
        line = output.sparkline(values, room)
        output.say(f"{output.escaped(name):{margin}}  {line}  {given[0]} to {given[-1]}")
    unfinished = sum("unfinished" in row.kept for row in rows)
    total = counted(len(rows) - unfinished, "checkpoint")
    total += f" and {counted(unfinished, 'unfinished save')}" * bool(unfinished)
    output.say(f"{total}, {byte_size(sum(row.bytes for row in rows))}")


def _age(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f} {unit}"
    return f"{max(0, seconds):.0f} s"
