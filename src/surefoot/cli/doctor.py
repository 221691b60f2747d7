"""`surefoot doctor`: its arguments and its report."""

from typing import TYPE_CHECKING, Annotated

import typer

from surefoot.cli import output
from surefoot.cli.aside import print_aside
from surefoot.runtime.wording import byte_size, counted

if TYPE_CHECKING:
    from surefoot.commands.doctor.findings import Diagnosis


def doctor(
    path: Annotated[str, typer.Argument(metavar="PATH")], as_json: output.Json = False
) -> None:
    """Find out whether saving to a folder will work, and what to resume from.

    Each finding comes with its remedy. Nothing that it creates stays.
    """
    from surefoot.commands.doctor import diagnose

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
    _print_others(found)
    print_aside(found.aside)
    for finding in found.findings:
        output.say()
        output.say(finding.message, finding.level, indent=9)
        if finding.remedy:
            output.say(finding.remedy, "remedy", indent=9)
    warnings = sum(finding.level == "warning" for finding in found.findings)
    output.say()
    if unchecked := str(found.unchecked):
        output.say(unchecked)
    output.say(f"{counted(problems, 'problem')}, {counted(warnings, 'warning')}.")
    raise typer.Exit(bool(problems))


def _print_others(found: "Diagnosis") -> None:
    if not found.others:
        return
    skimmed = f"; only the headers of {found.headers_only:,} were read" * bool(found.headers_only)
    output.say(f"{counted(found.others, 'checkpoint')} of other libraries{skimmed}.")
    for newest in found.newest[:5]:
        step = None if newest.step is None else f"step {newest.step}"
        proof = "verified" if newest.checksummed else "complete, not checksummed"
        facts = ", ".join(filter(None, [newest.format, step, byte_size(newest.bytes)]))
        output.say()
        output.say(f"{newest.path} ({facts}): {proof}.", "newest", indent=9)
        if newest.resume:
            output.say(newest.resume, "resume", indent=9, wrap=False)
    if rest := found.newest[5:]:
        output.say()
        output.say(f"--json has the newest in {counted(len(rest), 'older folder')} too.")
