"""Tells whether a save is under way in a folder."""

from __future__ import annotations

from surefoot.formats import reading, seals
from surefoot.storage import Store, processes, staging
from surefoot.storage.local import LocalStore


def has_live_writer(folder: Store) -> bool:
    """Whether a protected process that is provably alive has begun a save here."""
    if not isinstance(folder, LocalStore):
        return False
    with reading.explained(folder, ""):
        if not folder.is_folder(""):
            return False
        stages = (staging.Stage(folder, n) for n in filter(staging.NAME.fullmatch, folder.names()))
        if any(stage.is_writer_alive() for stage in stages):
            return True
    return bool((marker := seals.read_unsealed(folder)) and processes.is_alive(marker.writer))
