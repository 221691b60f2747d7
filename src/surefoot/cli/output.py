"""Printing that works on any terminal. Every line passes through `escaped`."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import shutil
import sys
import textwrap
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from surefoot.errors import redacted
from surefoot.runtime.compatibility import zip_exactly
from surefoot.runtime.wording import printable

if TYPE_CHECKING:
    from surefoot.commands.progress import Progress

Json = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]

_COLOURS = {
    "red": ("problem", "damaged", "unreadable", "missing", "unknown", "removed"),
    "yellow": ("warning", "unfinished", "changed", "reshaped", "retyped"),
    "green": ("ok", "complete", "newest", "added"),
}
_COLOUR_OF = {word: colour for colour, words in _COLOURS.items() for word in words}
_LONGEST_CELL = 400  # One name from a file would otherwise widen every row without limit.
_GAP = 2  # spaces between columns
_LEVELS, _PLAIN_LEVELS = "▁▂▃▄▅▆▇█", "_.-~=+*#"


def width() -> int | None:
    """None for a pipe or a file, whose lines are never broken."""
    return max(20, shutil.get_terminal_size().columns - 1) if sys.stdout.isatty() else None


def escaped(text: str) -> str:
    """Spells out control characters, and those that the terminal's code page lacks."""
    if text.isascii():
        return redacted(text) if text.isprintable() else printable(text)
    encoding = sys.stdout.encoding or "ascii"
    return printable(text).encode(encoding, "backslashreplace").decode(encoding)


def say(text: str = "", label: str = "", indent: int = 0, *, wrap: bool = True) -> None:
    """A paragraph. `label` goes in its margin, which is `indent` wide."""
    text, columns = escaped(text), width()
    indent = max(indent, len(label) + 2 * bool(label))
    lines = [text]
    if wrap and columns and indent + len(text) > columns:
        # A path stays in one piece, so that it can be copied.
        room = max(10, columns - indent)
        lines = textwrap.wrap(text, room, break_long_words=False, break_on_hyphens=False) or [""]
    margin = _coloured(label) + " " * (indent - len(label))
    typer.echo(margin + f"\n{' ' * indent}".join(lines))


def _coloured(word: str) -> str:
    plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb" or not width()
    return word if plain or word not in _COLOUR_OF else typer.style(word, fg=_COLOUR_OF[word])


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """A heading that starts with `>` puts its column to the right, and empty columns are left out.

    Columns that do not fit the terminal go in a further table, beside the first column again.
    Where even two do not fit, each row becomes a paragraph.
    """
    used = [n for n in range(len(header)) if any(row[n] for row in rows)]
    if not used:
        return
    from rich.cells import cell_len

    titles = [header[n].removeprefix(">") for n in used]
    cells = [list(map(escaped, titles)), *([escaped(_cut(row[n])) for n in used] for row in rows)]
    first, *rest = (
        _Column(column, max(map(cell_len, column)), header[n].startswith(">"))
        for n, column in zip_exactly(used, zip_exactly(*cells))
    )
    room = width() or math.inf
    if any(_width_of([first, column]) > room for column in rest):
        for name, *others in cells[1:]:
            say(name)
            if pairs := [f"{a}: {b}" for a, b in zip_exactly(cells[0][1:], others) if b]:
                say(", ".join(pairs), indent=4)
        return
    tables = [[first]]
    for column in rest:
        if _width_of([*tables[-1], column]) > room:
            tables.append([first])
        tables[-1].append(column)
    typer.echo("\n\n".join(map(_drawn, tables)))


def _cut(cell: str) -> str:
    return cell if len(cell) <= _LONGEST_CELL else f"{cell[:_LONGEST_CELL]}..."


class _Column(NamedTuple):
    cells: Sequence[str]
    width: int
    right: bool


def _width_of(columns: Sequence[_Column]) -> int:
    return sum(column.width + _GAP for column in columns) - _GAP


def _drawn(columns: Sequence[_Column]) -> str:
    from rich.console import Console
    from rich.segment import Segment, Segments
    from rich.table import Table
    from rich.text import Text

    # Each column is one cell of many lines, since rich is slow with thousands of cells. Neither
    # kind of cell is read as markup. Segments are faster, but only text can go to the right.
    grid = Table.grid()
    blocks: list[Text | Segments | str] = []
    for cells, size, right in columns:
        grid.add_column(width=size, justify="right", no_wrap=True)
        grid.add_column(width=_GAP)
        text = "\n".join(cells)
        blocks += [Text(text) if right else Segments([Segment(text)]), ""]
    grid.add_row(*blocks)
    console = Console(width=_width_of(columns) + _GAP, height=1, legacy_windows=False)
    lines = console.render_lines(grid, pad=False)
    return "\n".join("".join(part.text for part in line).rstrip() for line in lines)


def sparkline(values: Sequence[float], most: int) -> str:
    """Evenly sampled if there are more than `most`. A value that is not finite is a gap."""
    if len(values) > most:
        values = [values[n * (len(values) - 1) // (most - 1)] for n in range(most)]
    try:
        _LEVELS.encode(sys.stdout.encoding or "ascii")
        levels = _LEVELS
    except UnicodeEncodeError:
        levels = _PLAIN_LEVELS
    finite = [value / 2 for value in values if math.isfinite(value)]  # Halving avoids overflow.
    low, high = min(finite, default=0), max(finite, default=0)
    return "".join(
        levels[round((value / 2 - low) / (high - low or 1) * 7)] if math.isfinite(value) else " "
        for value in values
    )


def number(value: float | None) -> str:
    return "" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.4g}"


def shape(sizes: Sequence[int]) -> str:
    return f"[{', '.join(map(str, sizes))}]"


def brief(value: Any, items: int = 6, characters: int = 48) -> str:
    """A value from a file, cut to fit a line."""
    if isinstance(value, list):
        more = [f"... {len(value):,} in all"] * (len(value) > items)
        return f"[{', '.join([*(brief(item, items) for item in value[:items]), *more])}]"
    if type(value) in (str, bytes) and len(value) > characters:
        return f"{value[:characters]!r}... ({len(value):,} long)"
    if isinstance(value, int) and value.bit_length() > 4 * characters:
        return f"an integer of {value.bit_length():,} bits"
    return f"{value:.6g}" if isinstance(value, float) else repr(value)


def print_json(report: Any) -> None:
    import json

    typer.echo(json.dumps(_plain(report), indent=2, allow_nan=False))


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        value = vars(value)
    elif hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    if isinstance(value, str):
        return redacted(value)
    if isinstance(value, bytes):
        import base64

        return {"base64": base64.b64encode(value).decode()}
    if isinstance(value, int) and value.bit_length() > 4096:
        return hex(value)  # Python refuses to write thousands of decimal digits.
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value if value is None or isinstance(value, (str, int, float)) else str(value)


def finish(problems: Sequence[str], *, as_json: bool) -> None:
    """Lists the problems, unless the JSON has, and exits with 1 if there are any."""
    for problem in () if as_json else problems:
        say(problem, "problem")
    if problems:
        raise typer.Exit(1)


@contextlib.contextmanager
def progress() -> Iterator[Progress]:
    """A bar on standard error, if that is a terminal."""
    if sys.stderr.isatty():
        from surefoot.cli.progress_bar import Bar

        with contextlib.closing(Bar()) as bar:
            yield bar
    else:
        from surefoot.commands.progress import Progress

        yield Progress()
