"""The commands that change nothing: `doctor`, `ls`, `show`, `verify` and `diff`."""

import math
import time
from typing import TYPE_CHECKING, Annotated

import typer

from surefoot._text import byte_size, counted, natural
from surefoot.cli import output

if TYPE_CHECKING:
    from surefoot.commands.diff import Change
    from surefoot.commands.ls import Row
    from surefoot.commands.record_files import Records
    from surefoot.commands.show import Contents


def doctor(
    path: Annotated[str, typer.Argument(metavar="PATH")], as_json: output.Json = False
) -> None:
    """Find out whether saving to a folder will work.

    Each finding comes with its remedy. Nothing that it creates stays.
    """
    from surefoot.commands.doctor import diagnose

    with output.progress() as progress:
        found = diagnose(path, progress)
    problems = sum(finding.level == "problem" for finding in found.findings)
    if as_json:
        output.print_json(found)
        raise typer.Exit(bool(problems))
    facts = ["Writing, reading and deleting work" if found.writable else "Saving there fails"]
    if found.write_bytes_per_second:
        facts.append(f"{byte_size(found.write_bytes_per_second)}/s with the flush")
    if found.free_bytes is not None:
        facts.append(f"{byte_size(found.free_bytes)} free")
    output.say(found.path)
    output.say("; ".join(facts) + ".")
    if found.latest:
        output.say(
            f"{counted(found.checkpoints, 'checkpoint')}; {found.latest} "
            f"({byte_size(found.latest_bytes or 0)}) is the newest that verifies."
        )
    for finding in found.findings:
        output.say()
        output.say(finding.message, finding.level, indent=9)
        if finding.remedy:
            output.say(finding.remedy, "remedy", indent=9)
    warnings = sum(finding.level == "warning" for finding in found.findings)
    output.say()
    output.say(f"{counted(problems, 'problem')}, {counted(warnings, 'warning')}.")
    raise typer.Exit(bool(problems))


def ls(path: Annotated[str, typer.Argument(metavar="PATH")], as_json: output.Json = False) -> None:
    """List a folder's checkpoints, and why each is kept."""
    from surefoot.commands.ls import list_path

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


def show(
    path: Annotated[str, typer.Argument(metavar="PATH")],
    stats: Annotated[
        bool, typer.Option("--stats", help="Read the tensors, for statistics and NaN counts.")
    ] = False,
    first: Annotated[
        int, typer.Option("--first", min=0, metavar="N", help="How many records to print.")
    ] = 3,
    as_json: output.Json = False,
) -> None:
    """Show what is in a checkpoint or a record file.

    A folder stands for its newest checkpoint.
    """
    from surefoot.commands import record_files, show

    if target := record_files.file_meant(path):
        with output.progress() as progress:
            records = record_files.show_records(target, progress, first)
        (output.print_json if as_json else _print_records)(records)
        output.finish(records.problems, as_json=as_json)
    else:
        with output.progress() as progress:
            contents = show.show_checkpoint(path, progress, statistics=stats)
        (output.print_json if as_json else _print_checkpoint)(contents)
        output.finish(contents.problems, as_json=as_json)


def _print_checkpoint(contents: "Contents") -> None:
    from surefoot.commands.export import short_names

    elements = sum(math.prod(tensor.shape) for tensor in contents.tensors.values())
    output.say(contents.path)
    facts = [
        f"step {contents.step}",
        counted(len(contents.tensors), "tensor"),
        counted(elements, "element"),
        byte_size(contents.bytes),
        *(f"{name} {output.number(value)}" for name, value in contents.metrics.items()),
    ]
    output.say(", ".join(facts))
    output.say()
    cells, short = {}, short_names(contents.tensors)
    for name, (dtype, shape, size, statistics) in contents.tensors.items():
        figures = [output.number(figure) for figure in statistics or [None] * 6]
        cells[short[name]] = [dtype, output.shape(shape), byte_size(size), *figures]
    header = ["name", "type", "shape", ">size", ">min", ">max", ">mean", ">std", ">NaN", ">inf"]
    output.table(header, _as_tree(cells))
    if cells and contents.values:
        output.say()
    values = {name: [output.brief(value)] for name, value in contents.values.items()}
    output.table(["name", "value"], _as_tree(values))


def _as_tree(cells: dict[str, list[str]]) -> list[list[str]]:
    """A branch gets a line of its own only where names part ways."""
    paths = {name: tuple(name.split("/", 32)) for name in cells}
    children: dict[tuple[str, ...], set[str]] = {}
    for path in paths.values():
        for depth in range(1, len(path)):
            children.setdefault(path[:depth], set()).add(path[depth])
    rows, opened = [], set()
    for name in sorted(cells, key=lambda name: [natural(part) for part in paths[name]]):
        path, start, indent = paths[name], 0, ""
        for depth in range(1, len(path)):
            if len(children[path[:depth]]) > 1:
                if path[:depth] not in opened:
                    opened.add(path[:depth])
                    rows.append(
                        [f"{indent}{'/'.join(path[start:depth])}/", *[""] * len(cells[name])]
                    )
                start, indent = depth, indent + "  "
        rows.append([indent + "/".join(path[start:]), *cells[name]])
    return rows


def _print_records(found: "Records") -> None:
    output.say(found.path)
    facts = [counted(found.records, "record"), byte_size(found.bytes), found.compression]
    output.say(", ".join(filter(None, facts)))
    if found.features:
        rows = [
            [name, kind, f"{fewest:,}" + f" to {most:,}" * (most > fewest), f"{records:,}"]
            for name, (kind, fewest, most, records) in found.features.items()
        ]
        output.say()
        output.table(["feature", "type", ">values", f">in the first {found.sampled:,}"], rows)
    for position, record in enumerate(found.first):
        output.say()
        if isinstance(record, bytes):
            output.say(f"record {position}: {output.brief(record)}")
        else:
            output.say(f"record {position}:")
            for name, value in record.items():
                output.say(f"{name}: {output.brief(value)}", indent=2)


def verify(
    paths: Annotated[list[str], typer.Argument(metavar="PATH...")], as_json: output.Json = False
) -> None:
    """Check every checksum of checkpoints and record files.

    It goes through folders, and all that are below them.
    """
    from surefoot.commands import verify

    verdicts = []
    with output.progress() as progress:
        for verdict in verify.verify(paths, progress):
            verdicts.append(verdict)
            if not as_json:
                progress.clear()
                output.say(verdict.path, verdict.status, indent=12)
                for detail in verdict.details:
                    output.say(detail, indent=12)
    faults = sum(verdict.is_fault for verdict in verdicts)
    good = sum(verdict.status == "ok" for verdict in verdicts)
    if as_json:
        output.print_json({"results": verdicts})
    else:
        output.say(f"{good:,} verified, {counted(faults, 'problem')}.")
    raise typer.Exit(bool(faults or not good))


def diff(
    first: Annotated[str, typer.Argument(metavar="A")],
    second: Annotated[str, typer.Argument(metavar="B")],
    as_json: output.Json = False,
) -> None:
    """Compare two checkpoints, tensor by tensor.

    A folder stands for its newest checkpoint. The status is 1 if they differ.
    """
    from surefoot.commands.diff import compare
    from surefoot.commands.export import short_names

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
