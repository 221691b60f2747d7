"""The only code of protection's that deletes."""

from surefoot.protection.disposal.asked import (
    TOMBSTONE,
    adopt,
    delete,
    delete_later,
    delete_now,
    delete_tree,
    is_deleted,
    is_hidden,
    revive_folder,
)

__all__ = [
    "TOMBSTONE",
    "adopt",
    "delete",
    "delete_later",
    "delete_now",
    "delete_tree",
    "is_deleted",
    "is_hidden",
    "revive_folder",
]
