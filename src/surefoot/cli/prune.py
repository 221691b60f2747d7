"""`surefoot prune`: its arguments and its report."""

import sys
from typing import TYPE_CHECKING, Annotated, Any, Optional

import typer

from surefoot.cli import output
from surefoot.runtime.wording import byte_size, counted, natural, quoted

if TYPE_CHECKING:
    from surefoot.catalog.collect import Removal
    from surefoot.commands.aside import Clearing
    from surefoot.commands.prune import Pruning


def _count(flag: str, least: int, words: str) -> Any:
    return typer.Option(flag, min=least, metavar="N", help=words, show_default=False)


def prune(
    path: Annotated[str, typer.Argument(metavar="PATH")],
    last: Annotated[Optional[int], _count("--last", 1, "Keep the newest N steps.")] = None,
    best: Annotated[Optional[int], _count("--best", 1, "Keep the best N by --metric.")] = None,
    metric: Annotated[Optional[str], typer.Option(metavar="NAME", help="Goes with --best.")] = None,
    mode: Annotated[
        Optional[str], typer.Option(metavar="min|max", help="Which end of --metric is best.")
    ] = None,
    every_steps: Annotated[
        Optional[int], _count("--every-steps", 0, "Keep one every N steps; 0 for none.")
    ] = None,
    every_seconds: Annotated[
        Optional[int], _count("--every-seconds", 0, "Keep one every N seconds; 0 for none.")
    ] = None,
    tensorflow: Annotated[
        bool, typer.Option("--tensorflow", help="Prune what TensorFlow saved too.")
    ] = False,
    aside: Annotated[
        bool, typer.Option("--aside", help="Delete what was set aside, and nothing else.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list what would go.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    as_json: output.Json = False,
) -> None:
    """Delete old checkpoints and leftovers, after asking.

    It follows the rule that the run was saved with; an option changes its part of that rule.
    The newest, the best, and whatever is being read always stay.
    """
    from surefoot.catalog.retention import Keep
    from surefoot.commands.aside import Clearing
    from surefoot.commands.prune import Pruning

    scoring = {"best": best, "metric": metric, "mode": mode}
    if len({value is None for value in scoring.values()}) > 1 or mode not in (None, "min", "max"):
        raise typer.BadParameter(
            "--best, --metric and --mode go together, as in --best 1 --metric loss --mode min."
        )
    given = {"last": last, "every_steps": every_steps, "every_seconds": every_seconds, **scoring}
    changes: dict[str, Any] = {
        name: value or None for name, value in given.items() if value is not None
    }
    if aside and (changes or tensorflow):
        raise typer.BadParameter("--aside prunes no checkpoints, so it takes no rule for them.")
    try:
        Keep(**changes)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
    with output.progress() as progress:
        plan = (
            Clearing(path, progress)
            if aside
            else Pruning(path, changes, progress, tensorflow=tensorflow)
        )
    if not as_json:
        _print_plan(plan)
    removed: list[Removal] = []
    problems: list[str] = []
    if plan.removals and not dry_run and (yes or _confirmed(plan, as_json)):
        with output.progress() as progress:
            removed, problems = plan.carry_out(progress)
    if as_json:
        report = {"path": plan.path, "planned": plan.removals, "kept": plan.kept}
        deleted = [removal.name for removal in removed]
        output.print_json(
            report | {"deleted": deleted, "notes": [*plan.notes], "problems": problems}
        )
    else:
        for name in (removal.name for removal in plan.removals if removal.name in plan.kept):
            output.say(f"{quoted(name)} stays after all: {', '.join(plan.kept[name])}.")
        output.say(f"Deleted {_amount(removed)}." if removed else "Nothing was deleted.")
    output.finish(problems, as_json=as_json)


def _print_plan(plan: "Pruning | Clearing") -> None:
    rows = [[r.name, "delete", r.kind, byte_size(r.bytes)] for r in plan.removals]
    rows += [[name, "keep", ", ".join(reasons), ""] for name, reasons in plan.kept.items()]
    rows.sort(key=lambda row: natural(row[0]))
    output.table(["name", "plan", "why", ">size"], rows)
    for note in plan.notes:
        output.say(note)


def _confirmed(plan: "Pruning | Clearing", as_json: bool) -> bool:
    # The user must have seen the plan. Both streams count, since NUL passes for a terminal.
    if as_json or not (sys.stdin and sys.stdin.isatty() and sys.stdout.isatty()):
        raise typer.BadParameter(
            "nothing was deleted, since there is no terminal to ask on. Pass --yes to delete, or "
            "--dry-run only to look."
        )
    return typer.confirm(f"Delete {_amount(plan.removals)}?", default=False)


def _amount(removals: "list[Removal]") -> str:
    return f"{counted(len(removals), 'item')}, {byte_size(sum(r.bytes for r in removals))}"
