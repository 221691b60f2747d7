"""The metrics that other libraries record in their checkpoints."""

from __future__ import annotations

import ntpath
import re
from typing import Any

import numpy as np

from surefoot.formats.foreign import recorded_metrics
from surefoot.formats.view_reader import ViewReader

_BOOKKEEPING = re.compile(r"step|epoch|total_flos|.*(_runtime|_per_second|_preparation_time)")
_STEP = re.compile(r"step=([0-9]{1,18})")


def of_trainer(state: dict[str, Any]) -> dict[str, float]:
    """What was logged at the checkpoint's own step, over the last line that had a loss.

    An earlier evaluation is left out, since it scored other weights.
    """
    history = state.get("log_history")
    lines = [line for line in history if type(line) is dict] if type(history) is list else []
    chosen = [line for line in lines if "loss" in line][-1:]
    chosen += [line for line in lines if line.get("step") == state.get("global_step")]
    found = {name: value for line in chosen for name, value in recorded_metrics(line).items()}
    return {name: value for name, value in found.items() if not _BOOKKEEPING.fullmatch(name)}


def of_lightning(reader: ViewReader) -> dict[str, float]:
    """What each `ModelCheckpoint` monitors.

    Its `current_score` changes only when it keeps a checkpoint, and so may be an earlier step's.
    """
    callbacks, found = reader.tree.value.get("callbacks"), {}
    for state in callbacks.values() if isinstance(callbacks, dict) else ():
        if not (isinstance(state, dict) and isinstance(state.get("monitor"), str)):
            continue
        best = state.get("best_k_models")
        kept = {ntpath.basename(str(k)): v for k, v in best.items()} if type(best) is dict else {}
        steps = {int(step) for name in kept for step in _STEP.findall(name)}
        is_current = not steps or reader.summary.step in steps
        current = state.get("current_score") if is_current else None
        score = reader.number(kept.get(reader.reference.prefix, current))
        found[state["monitor"]] = score.item() if isinstance(score, np.generic) else score
    return recorded_metrics(found)
