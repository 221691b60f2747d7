"""Which checkpoints of a history to keep."""

from __future__ import annotations

import dataclasses
import math
import sys
from collections.abc import Sequence
from typing import Any, Literal

from surefoot.catalog.entries import Entry
from surefoot.runtime.arguments import whole_number

MAX_WAITING = 16  # checkpoints spared because their score may yet be reported


@dataclasses.dataclass(frozen=True)
class Keep:
    """Keeps the union of several rules. The newest checkpoint is always kept.

    Args:
        last: The newest so many steps.
        best: The best so many steps by `metric`. A score that is missing or not finite never wins.
        metric: A name given to `Run.save` or `Checkpoint.report`.
        mode: Whether the lowest or the highest score is best.
        every_steps: The first checkpoint at or after each multiple of this.
        every_seconds: The first checkpoint, and then each that is this long after the last so kept.

    Raises:
        TypeError, ValueError: For a count that is not a whole number, or `best` without `metric`.

    Example:
        >>> keep = surefoot.Keep(last=1, best=1, metric="loss")
        >>> with surefoot.Run("runs/a", keep=keep) as run:
        ...     for step, loss in [(1, 0.9), (2, 0.3), (3, 0.5), (4, 0.4)]:
        ...         _ = run.save(step, {"step": step}, metrics={"loss": loss})
        >>> [checkpoint.step for checkpoint in surefoot.checkpoints("runs/a")]
        [2, 4]
    """

    last: int = 1
    best: int = 0
    metric: str | None = None
    mode: Literal["min", "max"] = "min"
    every_steps: int | None = None
    every_seconds: float | None = None

    def __post_init__(self) -> None:
        whole_number("last", self.last, 0)
        whole_number("best", self.best, 0)
        if self.every_steps is not None:
            whole_number("every_steps", self.every_steps, 1)
        if self.every_seconds is not None and not self.every_seconds > 0:
            raise ValueError(f"every_seconds must be above 0, not {self.every_seconds!r}.")
        if self.mode not in ("min", "max"):
            raise ValueError(f"mode must be 'min' or 'max', not {self.mode!r}.")
        if bool(self.best) != isinstance(self.metric, str):
            raise ValueError("best and metric go together, as in Keep(best=1, metric='loss').")


def as_rule(keep: int | Keep | None) -> Keep | None:
    if keep is None or isinstance(keep, Keep):
        return keep
    return Keep(last=whole_number("keep", keep, 1))


def to_json(rule: Keep | None) -> dict[str, Any] | None:
    """Stored with each checkpoint, so that `surefoot ls` and `prune` know which is the best."""
    if rule is None:
        return None
    seconds = rule.every_seconds and min(float(rule.every_seconds), sys.float_info.max)
    counts = {"last": int(rule.last), "best": int(rule.best)}
    periods = {"every_steps": rule.every_steps and int(rule.every_steps), "every_seconds": seconds}
    return counts | {"metric": rule.metric if rule.best else None, "mode": rule.mode} | periods


def from_json(fields: Any) -> Keep | None:
    """None, which keeps all, also for a rule that this release does not understand."""
    try:
        return Keep(**fields)
    except (TypeError, ValueError):
        return None


def reasons_to_keep(history: Sequence[Entry], rules: Sequence[Keep]) -> dict[Entry, list[str]]:
    """Why each of a history's sound checkpoints, given oldest first, is kept. The rest may go."""
    chosen: dict[str, list[Entry]] = {}
    newest = history[-1]
    if newest.name:
        # A run that went back to an earlier step has not replaced later ones until it passes them.
        chosen["ahead"] = [each for each in history if each.about.step > newest.about.step]
        history = [each for each in history if each.about.step <= newest.about.step]
    # A step that was saved again counts once, by its newest save.
    steps = [*{each.about.step: each for each in history}.values()]
    steps.sort(key={each: position for position, each in enumerate(history)}.__getitem__)
    for rule in rules:
        for reason, group in {
            "last": steps[-max(rule.last, 1) :],
            "best": _best(history, rule),
            "waiting": waiting(steps, rule)[-MAX_WAITING:],
            "periodic": _every_steps(steps, rule) + _every_seconds(history, rule),
        }.items():
            chosen.setdefault(reason, []).extend(group)
    chosen["before NaN"] = [*before_nan(history).values()]
    reasons: dict[Entry, list[str]] = {}
    for reason, group in chosen.items():
        for each in set(group):
            reasons.setdefault(each, []).append(reason)
    if not newest.name:  # TensorFlow's state file may have missed it, and copying loses times.
        reasons.setdefault(max(reversed(history), key=lambda e: e.about.step), ["highest step"])
    return reasons


def waiting(history: Sequence[Entry], rule: Keep) -> list[Entry]:
    return [each for each in history if rule.best and rule.metric not in each.metrics]


def before_nan(history: Sequence[Entry]) -> dict[str, Entry]:
    """For each tensor with inf or NaN in the newest checkpoint, the last in which it had none."""
    found: dict[str, Entry] = {}
    spoilt = set(history[-1].about.nan)
    for each in history if spoilt else ():
        found |= dict.fromkeys(sorted(spoilt.difference(each.about.nan)), each)
    return found


def _best(history: Sequence[Entry], rule: Keep) -> list[Entry]:
    sign = 1 if rule.mode == "min" else -1
    ranks = {
        # A tie goes to the earlier step, and within a step to the later save.
        each: (sign * score, each.about.step, -position)
        for position, each in enumerate(history)
        if math.isfinite(score := each.metrics.get(rule.metric or "", math.nan))
    }
    best_of_step: dict[int, Entry] = {}
    for each in sorted(ranks, key=ranks.__getitem__):
        best_of_step.setdefault(each.about.step, each)
    return list(best_of_step.values())[: rule.best]


def _every_steps(steps: list[Entry], rule: Keep) -> list[Entry]:
    first_of_period: dict[int, Entry] = {}
    for each in sorted(steps, key=lambda each: each.about.step):
        if rule.every_steps and not 0 < each.about.step < rule.every_steps:
            first_of_period.setdefault(each.about.step // rule.every_steps, each)
    return list(first_of_period.values())


def _every_seconds(history: Sequence[Entry], rule: Keep) -> list[Entry]:
    kept: list[Entry] = []
    for each in history if rule.every_seconds else ():
        if not kept or each.about.time >= kept[-1].about.time + (rule.every_seconds or 0):
            kept.append(each)
    return kept
