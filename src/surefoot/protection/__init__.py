"""Protection for scripts that keep their own savers, names and formats.

`hooks/` has a module per library. Each saves through `transaction.staged`, and all that the process
remembers is in `session`.
"""

from __future__ import annotations

import atexit
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Any

    from surefoot.storage.paths import PathArgument

_HAS_TAKEN_BACK = "SUREFOOT_TAKEN_BACK"  # spares the script's children the same warnings
_is_protected = False


def protect(
    *,
    patience: float | None = None,
    mirror: Mapping[Any, PathArgument] | None = None,
    resume: bool | None = None,
) -> None:
    """Does what `surefoot run` does, for this process and the Python processes that it starts.

    Libraries may be imported before or after. Calling it again changes only what it is given.

    Args:
        patience: Seconds that storage may be unreachable before a save or a load raises. It is 600
            unless `surefoot run --patience` or an earlier call has set it.
        mirror: For each local folder, a second folder or a bucket. What the local one lacks is
            brought back before this returns, and what the script saves is then copied there.
            Naming the same pair again waits until the mirror has caught up.
        resume: Whether a Trainer, or a Lightning `fit`, that is given no checkpoint goes on from
            the newest that verifies in its own folder. Only the first for each folder does.

    Raises:
        PathError: A mirror cannot be reached, or both it and its local folder have changed.
        DamagedError: A mirror's only version of a file is damaged.
    """
    global _is_protected
    from surefoot.protection import hooks, launcher
    from surefoot.runtime import rescue_root

    if patience is not None:
        launcher.set_patience(patience)
    if resume is not None:
        launcher.set_resume(resume)
    if not _is_protected:
        _is_protected = True
        atexit.register(finish)
        hooks.install()
    launcher.protect_children(warn_only=launcher.warn_only())
    if mirror is not None:
        from surefoot.protection.mirror import protect as start_mirrors

        start_mirrors(mirror)
    if rescue_root.is_in_use() and not os.environ.get(_HAS_TAKEN_BACK):
        from surefoot.protection import rescue

        os.environ[_HAS_TAKEN_BACK] = "1"
        rescue.take_back_all()


def finish() -> None:
    """This is registered early, so that it runs after the script's own handlers, which may save."""
    if module := sys.modules.get("surefoot.protection.session"):
        module.session.finish()
    if module := sys.modules.get("surefoot.protection.mirror"):
        module.at_exit()
