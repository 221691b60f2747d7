"""`surefoot doctor`"""

from typing import Annotated

import typer

from surefoot._text import byte_size, counted
from surefoot.cli import output


def doctor(
    path: Annotated[str, typer.Argument(metavar="PATH")], as_json: output.Json = False
) -> None:
    """Find out whether saving to a folder will work.

    Each finding comes with its remedy. Nothing that it creates stays.
    """
    from surefoot.commands.diagnosing import diagnose

    with output.progress() as progress:
        found = diagnose(path, progress)
    problems = sum(finding.level == "problem" for finding in found.findings)
    if as_json:
        output.print_json(found)
        raise typer.Exit(bool(problems))
    facts = ["Writing, reading and deleting work" if found.writable else "Saving there fails"]
    if found.write_bytes_per_second:
        facts.append(f"{byte_size(found.write_bytes_per_second)}/s with the flush")
    if found.free_bytes is not None:
        facts.append(f"{byte_size(found.free_bytes)} free")
    output.say(found.path)
    output.say("; ".join(facts) + ".")
    if found.latest:
        output.say(
            f"{counted(found.checkpoints, 'checkpoint')}; {found.latest} "
            f"({byte_size(found.latest_bytes or 0)}) is the newest that verifies."
        )
    for finding in found.findings:
        output.say()
        output.say(finding.message, finding.level, indent=9)
        if finding.remedy:
            output.say(finding.remedy, "remedy", indent=9)
    warnings = sum(finding.level == "warning" for finding in found.findings)
    output.say()
    output.say(f"{counted(problems, 'problem')}, {counted(warnings, 'warning')}.")
    raise typer.Exit(bool(problems))
