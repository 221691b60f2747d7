"""`surefoot run`"""

# Annotations are not postponed here, since Typer cannot read those on Python 3.9.
import os
from typing import Annotated, Any, Optional

import typer
from typer.core import TyperCommand

from surefoot.runtime.compatibility import zip_exactly
from surefoot.runtime.wording import quoted

# Each option of `surefoot run`, with the number of values that follow it.
_OWN_OPTIONS = {
    "--resume": 0,
    "--warn-only": 0,
    "--patience": 1,
    "--mirror": 2,
    "-h": 0,
    "--help": 0,
}


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """All that follows our own options is Python's, even `--help` and `--`."""
        own, args = 0, list(args)
        while own < len(args) and (option := args[own].partition("=")[0]) in _OWN_OPTIONS:
            own += _OWN_OPTIONS[option] + (option == args[own]) or 1
            if option == "--mirror":  # Typer repeats only options that take one value.
                args.insert(own - 1, option)
                own += 1
        if own > len(args):
            return super().parse_args(ctx, args)  # The parser says which value is missing.
        rest = args[own + 1 :] if args[own : own + 1] == ["--"] else args[own:]
        return super().parse_args(ctx, [*args[:own], "--", *rest])


def run(
    command: Annotated[list[str], typer.Argument(metavar="(SCRIPT | -m MODULE) [ARGS]...")],
    resume: Annotated[
        bool,
        typer.Option(
            "--resume", help="Have Trainer or Lightning go on from its newest checkpoint."
        ),
    ] = False,
    warn_only: Annotated[
        bool, typer.Option("--warn-only", help="Warn of a doubtful flag or path; do not stop.")
    ] = False,
    patience: Annotated[
        Optional[float],
        typer.Option(metavar="SECONDS", help="How long to wait out an outage.  [default: 600]"),
    ] = None,
    mirror: Annotated[
        Optional[list[str]],
        typer.Option(
            metavar="LOCAL REMOTE",
            help="Bring the folder LOCAL back from REMOTE, a folder or a bucket, and copy what "
            "the script saves there. May be repeated.",
        ),
    ] = None,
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
    if patience is not None:
        try:
            launcher.set_patience(patience)
        except ValueError as error:
            raise typer.BadParameter(str(error)) from None
    if resume:
        launcher.set_resume(True)
    if mirror:
        from surefoot.protection.mirror import supervisor

        pairs = list(zip_exactly(mirror[::2], mirror[1::2]))
        raise SystemExit(supervisor.run_python(command, pairs, warn_only=warn_only))
    raise SystemExit(launcher.run_python(command, warn_only=warn_only))
