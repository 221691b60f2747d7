"""A training run never dies, and never loses work, over a file."""

from surefoot.errors import (
    DamagedError,
    MismatchError,
    NotFoundError,
    PathError,
    SaveError,
    SurefootError,
)
from surefoot.run.checkpoint import Checkpoint
from surefoot.run.destination import Report, check
from surefoot.run.finding import checkpoints, load
from surefoot.run.writer import Run

__all__ = [
    "Checkpoint",
    "DamagedError",
    "MismatchError",
    "NotFoundError",
    "PathError",
    "Report",
    "Run",
    "SaveError",
    "SurefootError",
    "check",
    "checkpoints",
    "load",
]
