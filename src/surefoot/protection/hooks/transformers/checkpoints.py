"""How Trainer names its checkpoint folders, and which ranks write them."""

from __future__ import annotations

import os
import re
from typing import Any

from surefoot.protection import calls, destinations, sets
from surefoot.protection.session import session

_CHECKPOINT = re.compile(r"checkpoint-([0-9]+)")
STATE = "trainer_state.json"  # Trainer writes it last.


def checkpoints_in(folder: Any) -> list[str]:
    """Trainer's folders by step, spelt as it spells them."""
    whole = destinations.absolute(os.fsdecode(folder) or ".")
    entries = calls.load(whole, lambda: session.disk.list(whole))
    names = [name for name, info in entries.items() if info.is_folder and step_of(name) is not None]
    return [os.path.join(folder, name) for name in sorted(names, key=lambda n: step_of(n) or 0)]


def step_of(path: str) -> int | None:
    return int(match[1]) if (match := _CHECKPOINT.fullmatch(os.path.basename(path))) else None


def checkpoints_beside(checkpoint: Any) -> list[str]:
    return checkpoints_in(os.path.dirname(os.path.normpath(checkpoint)))


def workers_of(trainer: Any) -> sets.Workers:
    arguments = trainer.args
    return sets.torch_workers(arguments.should_save) if arguments.world_size > 1 else sets.ALONE
