"""`surefoot cp`: its arguments and its report."""

from typing import Annotated

import typer

from surefoot.cli import output
from surefoot.cli.verify import tally
from surefoot.runtime.wording import byte_size, counted, some


def cp(
    source: Annotated[str, typer.Argument(metavar="SRC")],
    destination: Annotated[str, typer.Argument(metavar="DST")],
    as_json: output.Json = False,
) -> None:
    """Copy a run or one checkpoint into a folder or a bucket.

    What arrives is verified, and different data is never overwritten. Run it again to resume.
    """
    from surefoot.commands.cp import copy

    with output.progress() as progress:
        result = copy(source, destination, progress)
    if as_json:
        output.print_json(result)
    else:
        present = f" Already there: {len(result.present):,}." * bool(result.present)
        where = f"{byte_size(result.bytes)}, to {result.destination}.{present}"
        if result.others and not (result.copied or result.present):
            output.say(f"Copied {counted(result.other_files, 'file')}, {where}")
        else:
            others = f" and {counted(result.other_files, 'other file')}" * bool(result.other_files)
            output.say(
                f"Copied and verified {counted(len(result.copied), 'checkpoint')}{others}, {where}"
            )
        if result.others:
            output.say(f"Other libraries' checkpoints in the copy: {tally(result.others)}")
        for detail in (detail for verdict in result.others for detail in verdict.details):
            if detail not in result.problems:
                output.say(detail, "warning")
        if result.left_out:
            output.say(f"Left out: {some(result.left_out, 10)}.")
    output.finish(result.problems, as_json=as_json)
