"""Protection for scripts that keep their own savers, names and formats.

`hooks/` has a module per library. Each saves through `transaction.staged`, and all that the process
remembers is in `session`.
"""


def protect() -> None:
    """Does what `surefoot run` does, for this process and the Python processes that it starts.

    Libraries may be imported before or after. Calling it again changes nothing.
    """
    from surefoot.protection import hooks, launcher

    hooks.install()
    launcher.protect_children(warn_only=launcher.warn_only())
