"""`surefoot show`: its arguments and its report."""

import math
import re
from typing import TYPE_CHECKING, Annotated

import typer

from surefoot.cli import output
from surefoot.cli.limits import MOST_TENSORS, MOST_VALUES, All, outermost, say_hidden
from surefoot.runtime.wording import byte_size, counted, natural, some

if TYPE_CHECKING:
    from surefoot.commands.record_files import Records
    from surefoot.commands.show import Contents

_SETTINGS = re.compile(r"\{[^{}]{30,}\}")  # Lightning spells a callback's settings in its key.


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
    shown = outermost(contents.tensors, None if is_whole else MOST_TENSORS)
    for name in shown:
        dtype, shape, size, statistics = contents.tensors[name]
        figures = [output.number(figure) for figure in statistics or [None] * 6]
        cells[short[name]] = [dtype, output.shape(shape), byte_size(size), *figures]
    header = ["name", "type", "shape", ">size", ">min", ">max", ">mean", ">std", ">NaN", ">inf"]
    output.table(header, _as_tree(cells, is_whole=is_whole))
    say_hidden(len(contents.tensors) - len(shown))
    if cells and contents.values:
        output.say()
    shown = outermost(contents.values, None if is_whole else MOST_VALUES)
    values = {name: [output.brief(contents.values[name])] for name in shown}
    output.table(["name", "value"], _as_tree(values, is_whole=is_whole))
    say_hidden(len(contents.values) - len(shown))
    for note in contents.notes:
        output.say(note, "note")
    if contents.frozen:
        count = sum(math.prod(shape) for _, shape in contents.frozen.values())
        output.say()
        output.say(
            f"Left out {counted(len(contents.frozen), 'frozen tensor')} of "
            f"{counted(count, 'element')}, which a model must already have to load this:"
        )
        rows = {name: [dtype, output.shape(n)] for name, (dtype, n) in contents.frozen.items()}
        output.table(["name", "type", "shape"], _as_tree(rows, is_whole=is_whole))
    if contents.nan:
        output.say()
        names = [short.get(name, name) for name in contents.nan]
        is_counted = any(tensor.statistics for tensor in contents.tensors.values())
        say_nan(names, what="NaN" if is_counted else "Inf or NaN")


def say_nan(names: list[str], where: str = "", what: str = "NaN") -> None:
    if names:
        listed = some(sorted(names, key=natural), 10)
        output.say(f"{what} in {counted(len(names), 'tensor')}{where}: {listed}.", "warning")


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
