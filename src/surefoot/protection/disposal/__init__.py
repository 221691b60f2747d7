"""Decides whether protection may delete something, or sets it aside. Nothing else there deletes.

Three things are deleted: what the script asked to delete (`asked`), an earlier version once its
successor is whole and flushed (`aside.drop_versions`), and what Surefoot made itself and has
provably no more use for (`own`). Anything else that is in the way is set aside.
"""

from surefoot.protection.disposal.aside import (
    ASIDE,
    EARLIER,
    KEPT,
    SPARED,
    UNFINISHED,
    aside_version,
    drop_unfinished,
    drop_versions,
    move,
    set_aside,
)
from surefoot.protection.disposal.asked import (
    TOMBSTONE,
    adopt,
    delete,
    delete_all_but,
    delete_hidden,
    delete_later,
    delete_now,
    delete_tree,
    is_deleted,
    is_hidden,
    revive_folder,
)
from surefoot.protection.disposal.own import (
    delete_if_empty,
    delete_own,
    delete_record,
    delete_stage,
)
from surefoot.protection.disposal.spared import Shelf

__all__ = [
    "ASIDE",
    "EARLIER",
    "KEPT",
    "SPARED",
    "TOMBSTONE",
    "UNFINISHED",
    "Shelf",
    "adopt",
    "aside_version",
    "delete",
    "delete_all_but",
    "delete_hidden",
    "delete_if_empty",
    "delete_later",
    "delete_now",
    "delete_own",
    "delete_record",
    "delete_stage",
    "delete_tree",
    "drop_unfinished",
    "drop_versions",
    "is_deleted",
    "is_hidden",
    "move",
    "revive_folder",
    "set_aside",
]
