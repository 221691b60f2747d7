"""Deletes what Surefoot made itself, and no longer needs."""

from __future__ import annotations

import contextlib

from surefoot.protection.session import session
from surefoot.storage.staging import Stage


def delete_own(path: str) -> bool:
    """For a marker, a probe, a copy, or a save that provably failed. True once it is gone."""
    disk = session.disk
    with contextlib.suppress(OSError):
        if disk.is_real_folder(path):
            return disk.remove_scratch(path)
        disk.delete(path, patient=False)
        return True
    return False


def delete_record(path: str) -> None:
    """For a seal or a marker that must be gone, even after a power cut. Raises `OSError`."""
    session.disk.delete(path, flush=True)


def delete_stage(stage: Stage) -> bool:
    """For one that is published, that a whole successor outranks, or that provably failed."""
    return stage.discard()


def delete_if_empty(folder: str) -> bool:
    return session.disk.remove_if_empty(folder)
