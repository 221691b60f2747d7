"""`surefoot show`"""

import math
from typing import TYPE_CHECKING, Annotated

import typer

from surefoot._text import byte_size, counted
from surefoot.cli import output

if TYPE_CHECKING:
    from surefoot.commands.record_files import Records
    from surefoot.commands.showing import Contents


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
    from surefoot.commands import record_files, showing

    if target := record_files.file_meant(path):
        with output.progress() as progress:
            records = record_files.show_records(target, progress, first)
        (output.print_json if as_json else _print_records)(records)
        output.finish(records.problems, as_json=as_json)
    else:
        with output.progress() as progress:
            contents = showing.show_checkpoint(path, progress, statistics=stats)
        (output.print_json if as_json else _print_checkpoint)(contents)
        output.finish(contents.problems, as_json=as_json)


def _print_checkpoint(contents: "Contents") -> None:
    from surefoot.commands.naming import short_names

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
    for name in sorted(cells, key=lambda name: [output.natural(part) for part in paths[name]]):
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
