"""`surefoot repair`"""

from typing import Annotated

import typer

from surefoot._text import quoted
from surefoot.cli import output


def repair(
    path: Annotated[str, typer.Argument(metavar="PATH")],
    to: Annotated[
        str | None,
        typer.Option("--output", metavar="FILE", help="Where a record file's good records go."),
    ] = None,
    as_json: output.Json = False,
) -> None:
    """Mend a run's folder, or save a record file's good records.

    It rebuilds `checkpoint` and recovers stranded saves, and keeps whatever it replaces.
    """
    from surefoot.commands import repairing, walking
    from surefoot.records.files import RecordFile

    target = walking.resolve(path)
    if to is not None and not isinstance(target, RecordFile):
        raise typer.BadParameter(f"--output goes with a record file, which {quoted(path)} is not.")
    with output.progress() as progress:
        result = repairing.repair(target, to, progress)
    if as_json:
        output.print_json(result)
    else:
        for line in (*result.done, *result.notes):
            output.say(line)
        if not (result.done or result.problems):
            output.say("There is nothing to repair.")
    output.finish(result.problems, as_json=as_json)
