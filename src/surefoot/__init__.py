"""A training run never dies, and never loses work, over a file."""

import importlib
from typing import TYPE_CHECKING, Any

from surefoot.errors import (
    DamagedError,
    MismatchError,
    NotFoundError,
    PathError,
    SaveError,
    SurefootError,
)

if TYPE_CHECKING:
    from surefoot.protection import protect
    from surefoot.run.checkpoint import Checkpoint
    from surefoot.run.destination import Report, check
    from surefoot.run.finding import checkpoints, load
    from surefoot.run.retention import Keep
    from surefoot.run.watching import watch
    from surefoot.run.writer import Run

__all__ = [
    "Checkpoint",
    "DamagedError",
    "Keep",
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
    "protect",
    "watch",
]

# Imported on first use: NumPy and protobuf take time, and read settings that a script may yet make.
_HOMES = {
    "Checkpoint": "run.checkpoint",
    "Keep": "run.retention",
    "Report": "run.destination",
    "Run": "run.writer",
    "check": "run.destination",
    "checkpoints": "run.finding",
    "load": "run.finding",
    "protect": "protection",
    "watch": "run.watching",
}

if not TYPE_CHECKING:  # A type checker would take every misspelt name for one of these.

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'surefoot' has no attribute {name!r}")
        return getattr(importlib.import_module(f"surefoot.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
