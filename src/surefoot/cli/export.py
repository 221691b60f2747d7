"""`surefoot export`: its arguments and its report."""

from typing import Annotated, Optional

import typer

from surefoot._text import counted, quoted, some
from surefoot.cli import output


def export(
    source: Annotated[str, typer.Argument(metavar="SRC")],
    file: Annotated[str, typer.Argument(metavar="OUT")],
    only: Annotated[
        Optional[str],
        typer.Option(metavar="NAME", help="Just this subtree, such as model, without its name."),
    ] = None,
    as_json: output.Json = False,
) -> None:
    """Write a checkpoint's tensors to .safetensors or .npz.

    A folder stands for its newest checkpoint that verifies.
    """
    from surefoot.commands import export

    if not file.lower().endswith(export.SUFFIXES):
        raise typer.BadParameter(f"{quoted(file)} must end in .safetensors or .npz.")
    with output.progress() as progress:
        result = export.export(source, file, only, progress)
    if as_json:
        output.print_json(result)
        return
    output.say(f"Wrote {counted(result.tensors, 'tensor')} of {result.source} to {result.output}.")
    for dtype in sorted(set(result.converted.values())):
        names = [name for name, new in result.converted.items() if new == dtype]
        output.say(f"Converted to {dtype} for the format, without loss: {some(names)}.")
    if result.skipped:
        output.say(f"Left out, as the format has no such type: {some(result.skipped)}.")
    for note in result.notes:
        output.say(note)
