"""The commands and their parser.

Every command is defined at start-up, so each imports what is slow inside its function. Their
modules do not postpone annotations, since Typer cannot read those on Python 3.9.

A command raises `typer.BadParameter` for wrong usage (status 2) and `SurefootError` for anything
else that the user can put right (status 1). Neither shows a traceback.
"""

import io
import sys

import typer

from surefoot.cli import cp, diff, doctor, export, ls, prune, repair, run, show, verify
from surefoot.errors import SurefootError
from surefoot.runtime.wording import cause, printable, quoted, remedy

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


app.command(cls=run.Command, options_metavar="[OPTIONS]")(run.run)
app.command()(doctor.doctor)
app.command()(ls.ls)
app.command()(show.show)
app.command()(verify.verify)
app.command()(diff.diff)
app.command()(repair.repair)
app.command()(prune.prune)
app.command()(cp.cp)
app.command()(export.export)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A legacy code page lacks most characters.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        # On Windows, Click would expand wildcards and variables, even in a script's arguments.
        app(sys.argv[1:], prog_name="surefoot")
    except SurefootError as error:
        _fail(str(error))
    except OSError as error:
        where = f"{quoted(error.filename)}: " if error.filename else ""
        _fail(f"{where}{cause(error)}. {remedy(error, 'Check the disk or connection.')}")


def _fail(message: str) -> None:
    typer.echo("Error: " + "\n".join(map(printable, message.split("\n"))), err=True)
    sys.exit(1)
