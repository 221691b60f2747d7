"""`surefoot verify`"""

from typing import Annotated

import typer

from surefoot._text import counted
from surefoot.cli import output


def verify(
    paths: Annotated[list[str], typer.Argument(metavar="PATH...")], as_json: output.Json = False
) -> None:
    """Check every checksum of checkpoints and record files.

    It goes through folders, and all that are below them.
    """
    from surefoot.commands import verifying

    verdicts = []
    with output.progress() as progress:
        for verdict in verifying.verify(paths, progress):
            verdicts.append(verdict)
            if not as_json:
                progress.clear()
                output.say(verdict.path, verdict.status, indent=12)
                for detail in verdict.details:
                    output.say(detail, indent=12)
    faults = sum(verdict.is_fault for verdict in verdicts)
    good = sum(verdict.status == "ok" for verdict in verdicts)
    if as_json:
        output.print_json({"results": verdicts})
    else:
        output.say(f"{good:,} verified, {counted(faults, 'problem')}.")
    raise typer.Exit(bool(faults or not good))
