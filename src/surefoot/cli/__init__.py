"""The command line, one module per command. The only code that prints.

Every command's module is imported at start-up, so it imports what is slow inside its function.
A command raises `typer.BadParameter` for wrong usage (status 2) and `SurefootError` for anything
else that the user can put right (status 1). Neither shows a traceback.
"""

import sys

import typer

from surefoot.cli import run
from surefoot.errors import SurefootError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Plain help appears in half the time.
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.callback()
def _surefoot() -> None:
    """A training run never dies, and never loses work, over a file."""


app.command(cls=run.Command, options_metavar="[--warn-only]")(run.run)


def main() -> None:
    try:
        # On Windows, Click would expand wildcards and variables, even in a script's arguments.
        app(sys.argv[1:], prog_name="surefoot")
    except SurefootError as error:
        typer.echo(f"Error: {error}", err=True)
        sys.exit(1)
