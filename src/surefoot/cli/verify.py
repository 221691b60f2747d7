"""`surefoot verify`: its arguments and its report."""

import collections
import os
from typing import TYPE_CHECKING, Annotated

import typer

from surefoot.cli import output
from surefoot.cli.limits import MOST_FILES, All, say_hidden
from surefoot.runtime.wording import counted

if TYPE_CHECKING:
    from surefoot.commands.verify import Verdict


def verify(
    paths: Annotated[list[str], typer.Argument(metavar="PATH...")],
    everything: All = False,
    as_json: output.Json = False,
) -> None:
    """Check every checksum of checkpoints and record files.

    It goes through folders, and all that are below them.
    """
    from surefoot.commands import foreign_checkpoints, verify

    verdicts, unchecked, hidden = [], foreign_checkpoints.Unchecked(), 0
    by_folder: collections.Counter[str] = collections.Counter()
    with output.progress() as progress:
        for verdict in verify.verify(paths, progress, unchecked):
            verdicts.append(verdict)
            if verdict.format and not (verdict.is_fault or everything):
                folder = os.path.dirname(verdict.path)
                by_folder[folder] += 1
                if by_folder[folder] > MOST_FILES:
                    hidden += 1
                    continue
            if not as_json:
                progress.clear()
                is_weaker = verdict.status == "ok" and not verdict.checksummed
                output.say(verdict.path, "complete" if is_weaker else verdict.status, indent=12)
                for detail in verdict.details:
                    output.say(detail, indent=12)
    if as_json:
        output.print_json({"results": verdicts, "unchecked": unchecked})
    else:
        say_hidden(hidden)
        if passed_over := str(unchecked):
            output.say(passed_over)
        output.say(tally(verdicts))
    is_any_good = any(verdict.status == "ok" for verdict in verdicts)
    raise typer.Exit(any(verdict.is_fault for verdict in verdicts) or not is_any_good)


def tally(verdicts: "list[Verdict]") -> str:
    good = [verdict.checksummed for verdict in verdicts if verdict.status == "ok"]
    faults = counted(sum(verdict.is_fault for verdict in verdicts), "problem")
    if all(good):
        return f"{len(good):,} verified, {faults}."
    verified = f"{sum(good):,} verified; " * any(good)
    return f"{verified}{good.count(False):,} complete, not checksummed; {faults}."
