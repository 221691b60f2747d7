"""The commands that change nothing: `doctor`, `ls`, `show`, `verify` and `diff`."""

# Annotations are not postponed here, since Typer cannot read those on Python 3.9.
import collections
import math
import os
import re
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated

import typer

from surefoot._text import byte_size, counted, natural, some
from surefoot.cli import output

if TYPE_CHECKING:
    from surefoot.commands.diff import Change
    from surefoot.commands.doctor import Diagnosis
    from surefoot.commands.ls import Row
    from surefoot.commands.record_files import Records
    from surefoot.commands.show import Contents
    from surefoot.commands.verify import Verdict

# Other libraries' files and folders may hold thousands of each. `--all` lifts these limits.
MOST_FILES, MOST_TENSORS, MOST_VALUES = 30, 300, 40
_SETTINGS = re.compile(r"\{[^{}]{30,}\}")  # Lightning spells a callback's settings in its key.
All = Annotated[bool, typer.Option("--all", help="Print every row of a long report.")]


def doctor(
    path: Annotated[str, typer.Argument(metavar="PATH")], as_json: output.Json = False
) -> None:
    """Find out whether saving to a folder will work, and what to resume from.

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
    _print_others(found)
    for finding in found.findings:
        output.say()
        output.say(finding.message, finding.level, indent=9)
        if finding.remedy:
            output.say(finding.remedy, "remedy", indent=9)
    warnings = sum(finding.level == "warning" for finding in found.findings)
    output.say()
    if unchecked := str(found.unchecked):
        output.say(unchecked)
    output.say(f"{counted(problems, 'problem')}, {counted(warnings, 'warning')}.")
    raise typer.Exit(bool(problems))


def _print_others(found: "Diagnosis") -> None:
    if not found.others:
        return
    skimmed = f"; only the headers of {found.headers_only:,} were read" * bool(found.headers_only)
    output.say(f"{counted(found.others, 'checkpoint')} of other libraries{skimmed}.")
    for newest in found.newest[:5]:
        step = None if newest.step is None else f"step {newest.step}"
        proof = "verified" if newest.checksummed else "complete, not checksummed"
        facts = ", ".join(filter(None, [newest.format, step, byte_size(newest.bytes)]))
        output.say()
        output.say(f"{newest.path} ({facts}): {proof}.", "newest", indent=9)
        if newest.resume:
            output.say(newest.resume, "resume", indent=9, wrap=False)
    if rest := found.newest[5:]:
        output.say()
        output.say(f"--json has the newest in {counted(len(rest), 'older folder')} too.")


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
    if not (listing.checkpoints or listing.others or rows):
        below = f" Folders in it: {', '.join(listing.folders)}" if listing.folders else ""
        output.say(f"There are no checkpoints in {listing.path}.{below}")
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
    now, titles = time.time(), [f">{name}" for name in metrics]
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
    _say_hidden(len(hidden))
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


def _say_hidden(count: int) -> None:
    if count:
        output.say(f"... and {count:,} more, which --all prints.")


def _outermost(names: Iterable[str], most: "int | None") -> list[str]:
    """`most` of them: from each top branch in turn, its least deeply nested."""
    turns, taken = {}, collections.Counter[str]()
    for name in sorted(names, key=lambda name: name.count("/")):
        top = name.partition("/")[0]
        taken[top] += 1
        turns[name] = taken[top]
    return sorted(turns, key=turns.__getitem__)[:most]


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
    everything: All = False,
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
        if as_json:
            output.print_json(contents)
        else:
            _print_checkpoint(contents, is_whole=everything or not contents.format)
        output.finish(contents.problems, as_json=as_json)


def _print_checkpoint(contents: "Contents", *, is_whole: bool) -> None:
    from surefoot.commands.contents import short_names

    elements = sum(math.prod(tensor.shape) for tensor in contents.tensors.values())
    output.say(contents.path)
    facts = [
        contents.format,
        None if contents.step is None else f"step {contents.step}",
        None if contents.notes else counted(len(contents.tensors), "tensor"),
        None if contents.notes else counted(elements, "element"),
        byte_size(contents.bytes),
        *(f"{name} {output.number(value)}" for name, value in contents.metrics.items()),
    ]
    output.say(", ".join(filter(None, facts)))
    output.say()
    cells, short = {}, short_names(contents.tensors)
    shown = _outermost(contents.tensors, None if is_whole else MOST_TENSORS)
    for name in shown:
        dtype, shape, size, statistics = contents.tensors[name]
        figures = [output.number(figure) for figure in statistics or [None] * 6]
        cells[short[name]] = [dtype, output.shape(shape), byte_size(size), *figures]
    header = ["name", "type", "shape", ">size", ">min", ">max", ">mean", ">std", ">NaN", ">inf"]
    output.table(header, _as_tree(cells, is_whole=is_whole))
    _say_hidden(len(contents.tensors) - len(shown))
    if cells and contents.values:
        output.say()
    shown = _outermost(contents.values, None if is_whole else MOST_VALUES)
    values = {name: [output.brief(contents.values[name])] for name in shown}
    output.table(["name", "value"], _as_tree(values, is_whole=is_whole))
    _say_hidden(len(contents.values) - len(shown))
    for note in contents.notes:
        output.say(note, "note")
    if contents.nan:
        output.say()
        _say_nan([short.get(name, name) for name in contents.nan])


def _say_nan(names: list[str], where: str = "") -> None:
    if names:
        listed = some(sorted(names, key=natural), 10)
        output.say(f"NaN in {counted(len(names), 'tensor')}{where}: {listed}.", "warning")


def _as_tree(cells: dict[str, list[str]], *, is_whole: bool) -> list[list[str]]:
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
    return rows if is_whole else [[_SETTINGS.sub("{...}", name), *rest] for name, *rest in rows]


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
    paths: Annotated[list[str], typer.Argument(metavar="PATH...")],
    everything: All = False,
    as_json: output.Json = False,
) -> None:
    """Check every checksum of checkpoints and record files.

    It goes through folders, and all that are below them.
    """
    from surefoot.commands import others, verify

    verdicts, unchecked, hidden = [], others.Unchecked(), 0
    by_folder: collections.Counter[str] = collections.Counter()
    with output.progress() as progress:
        for verdict in verify.verify(paths, progress, unchecked):
            verdicts.append(verdict)
            if verdict.format and not (verdict.is_fault or everything):
                folder = os.path.dirname(verdict.path)
                by_folder[folder] += 1
                if by_folder[folder] > MOST_FILES:
                    hidden += 1
                    continue
            if not as_json:
                progress.clear()
                is_weaker = verdict.status == "ok" and not verdict.checksummed
                output.say(verdict.path, "complete" if is_weaker else verdict.status, indent=12)
                for detail in verdict.details:
                    output.say(detail, indent=12)
    if as_json:
        output.print_json({"results": verdicts, "unchecked": unchecked})
    else:
        _say_hidden(hidden)
        if passed_over := str(unchecked):
            output.say(passed_over)
        output.say(tally(verdicts))
    is_any_good = any(verdict.status == "ok" for verdict in verdicts)
    raise typer.Exit(any(verdict.is_fault for verdict in verdicts) or not is_any_good)


def tally(verdicts: "list[Verdict]") -> str:
    good = [verdict.checksummed for verdict in verdicts if verdict.status == "ok"]
    faults = counted(sum(verdict.is_fault for verdict in verdicts), "problem")
    if all(good):
        return f"{len(good):,} verified, {faults}."
    verified = f"{sum(good):,} verified; " * any(good)
    return f"{verified}{good.count(False):,} complete, not checksummed; {faults}."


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
        shown = set(_outermost((v.name for v in found.values), None if is_whole else MOST_VALUES))
        for name, change, before, after in (v for v in found.values if v.name in shown):
            sides = [before] * (change != "added") + [after] * (change != "removed")
            rows.append([name, change, " -> ".join(map(output.brief, sides)), "", "", ""])
        output.table(["name", "change", "what", ">differing", ">largest", ">relative"], rows)
        differences = len(found.tensors) + len(found.values)
        _say_hidden(differences - len(rows))
        for note in found.notes:
            output.say(note, "note")
        _say_nan([short[each.name] for each in found.nan if each.first], " of A")
        _say_nan([short[each.name] for each in found.nan if each.second], " of B")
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
