"""`surefoot repair`: its arguments and its report."""

from typing import Annotated, Optional

import typer

from surefoot.cli import output
from surefoot.runtime.wording import quoted


def repair(
    path: Annotated[str, typer.Argument(metavar="PATH")],
    to: Annotated[
        Optional[str],
        typer.Option("--output", metavar="FILE", help="Where a record file's good records go."),
    ] = None,
    accept: Annotated[
        bool, typer.Option("--accept", help="Seal a checkpoint's folder as it is now.")
    ] = False,
    as_json: output.Json = False,
) -> None:
    """Mend a run's folder, or save a record file's good records.

    It rebuilds `checkpoint` and recovers interrupted saves, and keeps whatever it replaces.
    """
    from surefoot.commands import repair, targets
    from surefoot.records.files import RecordFile

    target = None if accept else targets.resolve(path)
    if to is not None and not isinstance(target, RecordFile):
        other = "not with --accept" if accept else f"which {quoted(path)} is not"
        raise typer.BadParameter(f"--output goes with a record file, {other}.")
    with output.progress() as progress:
        result = repair.accept(path) if target is None else repair.repair(target, to, progress)
    if as_json:
        output.print_json(result)
    else:
        for line in (*result.done, *result.notes):
            output.say(line)
        if not (result.done or result.problems):
            output.say("There is nothing to repair.")
    output.finish(result.problems, as_json=as_json)
