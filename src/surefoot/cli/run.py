"""`surefoot run`"""

import os
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from surefoot._text import quoted

_OWN_OPTIONS = ("--warn-only", "-h", "--help")


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """All that follows our own options is Python's, even `--help` and `--`."""
        own = next((n for n, word in enumerate(args) if word not in _OWN_OPTIONS), len(args))
        rest = args[own + 1 :] if args[own : own + 1] == ["--"] else args[own:]
        return super().parse_args(ctx, [*args[:own], "--", *rest])


def run(
    command: Annotated[list[str], typer.Argument(metavar="(SCRIPT | -m MODULE) [ARGS]...")],
    warn_only: Annotated[
        bool, typer.Option("--warn-only", help="Warn of a doubtful flag or path; do not stop.")
    ] = False,
) -> None:
    """Run a training script, unchanged, with its saves protected.

    Use it in place of `python`. The script's child processes are protected too.
    """
    from surefoot.protection import launcher

    first = command[0]
    if command == ["-m"]:
        raise typer.BadParameter("-m needs a module's name.")
    if first.startswith("-") and not first.startswith("-m"):
        raise typer.BadParameter(
            f"{quoted(first)} is not an option of `surefoot run`. Put a script's own flags after "
            "its name, and set Python's by variables such as PYTHONUNBUFFERED."
        )
    if not first.startswith("-m") and not os.path.exists(first):
        raise typer.BadParameter(
            f"there is no script {quoted(first)}. Give its path, or -m and a module's name."
        )
    raise SystemExit(launcher.run_python(command, warn_only=warn_only))
