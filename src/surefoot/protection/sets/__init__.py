"""Protects a folder that one call of a library writes: a set. This is all that a hook needs.

    sets.save_staged(folder, "save_pretrained", write, ...)     # what one process saves
    with sets.writing(folder, "Trainer", workers=workers):      # what must be written in place
        the library's own save
    for old in sets.whole(folders)[:-limit]:
        sets.prune(old)
    folder = sets.newest(folders, workers=workers)              # for "the latest"
    load(sets.require(folder, workers=workers))

Paths are as the script spelt them, and a URL passes through. Lists of folders are oldest first.
A call that takes `workers` must be made by all of them, and gives all the same answer or error.
`seal` has the steps on disk, and `verify` says what is whole. Both are slow to import.
"""

from surefoot.protection.sets.begin import EVERYTHING, OpenSet, is_inside, open_at, writing
from surefoot.protection.sets.choose import (
    is_broken,
    is_verified,
    newest,
    readable,
    require,
    require_file,
    whole,
)
from surefoot.protection.sets.edits import (
    accept,
    amending,
    is_only_begun,
    prune,
    release,
    release_all,
    sealed_names,
    settle,
)
from surefoot.protection.sets.ranks import (
    ALONE,
    Workers,
    all_have_come,
    is_one_of_several,
    torch_workers,
)
from surefoot.protection.sets.staged import save_staged

__all__ = [
    "ALONE",
    "EVERYTHING",
    "OpenSet",
    "Workers",
    "accept",
    "all_have_come",
    "amending",
    "is_broken",
    "is_inside",
    "is_one_of_several",
    "is_only_begun",
    "is_verified",
    "newest",
    "open_at",
    "prune",
    "readable",
    "release",
    "release_all",
    "require",
    "require_file",
    "save_staged",
    "sealed_names",
    "settle",
    "torch_workers",
    "whole",
    "writing",
]
