"""Protection for scripts that keep their own savers, names and formats.

`libraries/` has the hooks, one module per library. What they share lies beside it.
"""


def protect() -> None:
    """Does what `surefoot run` does, for this process and the Python processes that it starts.

    Libraries may be imported before or after. Calling it again changes nothing.
    """
    from surefoot.protection import launcher, libraries, report

    libraries.install()
    launcher.protect_children(warn_only=report.warn_only())
