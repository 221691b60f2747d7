"""`surefoot cp`"""

from typing import Annotated

import typer

from surefoot._text import byte_size, counted
from surefoot.cli import output


def cp(
    source: Annotated[str, typer.Argument(metavar="SRC")],
    destination: Annotated[str, typer.Argument(metavar="DST")],
    as_json: output.Json = False,
) -> None:
    """Copy a run or one checkpoint into a folder or a bucket.

    What arrives is verified, and different data is never overwritten. Run it again to resume.
    """
    from surefoot.commands.copying import copy

    with output.progress() as progress:
        result = copy(source, destination, progress)
    if as_json:
        output.print_json(result)
    else:
        others = f" and {counted(result.other_files, 'other file')}" * bool(result.other_files)
        present = f" Already there: {len(result.present):,}." * bool(result.present)
        output.say(
            f"Copied and verified {counted(len(result.copied), 'checkpoint')}{others}, "
            f"{byte_size(result.bytes)}, to {result.destination}.{present}"
        )
        if result.left_out:
            output.say(f"Left out: {output.some(result.left_out, 10)}.")
    output.finish(result.problems, as_json=as_json)
