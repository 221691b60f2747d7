"""`surefoot export`"""

from typing import Annotated

import typer

from surefoot._text import counted, quoted
from surefoot.cli import output


def export(
    source: Annotated[str, typer.Argument(metavar="SRC")],
    file: Annotated[str, typer.Argument(metavar="OUT")],
    only: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Just this subtree, such as model, without its name."),
    ] = None,
    as_json: output.Json = False,
) -> None:
    """Write a checkpoint's tensors to .safetensors or .npz.

    A folder stands for its newest checkpoint that verifies.
    """
    from surefoot.commands import exporting

    if not file.lower().endswith(exporting.SUFFIXES):
        raise typer.BadParameter(f"{quoted(file)} must end in .safetensors or .npz.")
    with output.progress() as progress:
        result = exporting.export(source, file, only, progress)
    if as_json:
        output.print_json(result)
        return
    output.say(f"Wrote {counted(result.tensors, 'tensor')} of {result.source} to {result.output}.")
    for dtype in sorted(set(result.converted.values())):
        names = [name for name, new in result.converted.items() if new == dtype]
        output.say(f"Converted to {dtype} for the format, without loss: {output.some(names)}.")
    if result.skipped:
        output.say(f"Left out, as the format has no such type: {output.some(result.skipped)}.")
