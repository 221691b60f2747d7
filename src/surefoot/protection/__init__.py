"""Protection for scripts that keep their own savers, names and formats.

`hooks/` has a module per library. Each saves through `transaction.staged`, and all that the process
remembers is in `session`.
"""

import atexit
import sys

_is_protected = False


def protect(*, patience: float | None = None) -> None:
    """Does what `surefoot run` does, for this process and the Python processes that it starts.

    Libraries may be imported before or after. Calling it again changes only what it is given.

    Args:
        patience: Seconds that storage may be unreachable before a save or a load raises. It is 600
            unless `surefoot run --patience` or an earlier call has set it.
    """
    global _is_protected
    from surefoot.protection import hooks, launcher

    if patience is not None:
        launcher.set_patience(patience)
    if not _is_protected:
        _is_protected = True
        atexit.register(_finish)
        hooks.install()
    launcher.protect_children(warn_only=launcher.warn_only())


def _finish() -> None:
    """This is registered early, so that it runs after the script's own handlers, which may save."""
    if module := sys.modules.get("surefoot.protection.session"):
        module.session.finish()
