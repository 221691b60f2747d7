"""Which checkpoints of a history to keep."""

import dataclasses
import math
import sys
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

from surefoot.run import arguments
from surefoot.run.names import Name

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
    """

    last: int = 1
    best: int = 0
    metric: str | None = None
    mode: Literal["min", "max"] = "min"
    every_steps: int | None = None
    every_seconds: float | None = None

    def __post_init__(self) -> None:
        arguments.whole_number("last", self.last, 0)
        arguments.whole_number("best", self.best, 0)
        if self.every_steps is not None:
            arguments.whole_number("every_steps", self.every_steps, 1)
        if self.every_seconds is not None and not self.every_seconds > 0:
            raise ValueError(f"every_seconds must be above 0, not {self.every_seconds!r}.")
        if self.mode not in ("min", "max"):
            raise ValueError(f"mode must be 'min' or 'max', not {self.mode!r}.")
        if bool(self.best) != isinstance(self.metric, str):
            raise ValueError("best and metric go together, as in Keep(best=1, metric='loss').")


class Scored(NamedTuple):
    name: Name
    time: float
    metrics: Mapping[str, float]
    nan: tuple[str, ...] = ()


def as_rule(keep: int | Keep | None) -> Keep | None:
    if keep is None or isinstance(keep, Keep):
        return keep
    return Keep(last=arguments.whole_number("keep", keep, 1))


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


def reasons_to_keep(
    history: Iterable[Scored], rule: Keep, *, ahead: bool = True
) -> dict[Name, list[str]]:
    """Why each is kept: "last", "best", "waiting", "periodic", "ahead" or "before NaN"."""
    everything = sorted(history, key=lambda each: each.name)
    # A run that went back to an earlier step has not replaced the later ones until it passes them.
    ordered = [
        each for each in everything if not ahead or each.name.step <= everything[-1].name.step
    ]
    # A step that was saved again counts once, by its newest save.
    steps = sorted({each.name.step: each for each in ordered}.values(), key=lambda e: e.name)
    chosen = {
        "last": steps[-max(rule.last, 1) :],
        "best": _best(ordered, rule),
        "waiting": waiting(steps, rule)[-MAX_WAITING:],
        "periodic": _every_steps(steps, rule) + _every_seconds(ordered, rule),
        "ahead": [
            each for each in everything if ahead and each.name.step > everything[-1].name.step
        ],
        "before NaN": list(before_nan(ordered).values()),
    }
    reasons: dict[Name, list[str]] = {}
    for reason, group in chosen.items():
        for name in {each.name for each in group}:
            reasons.setdefault(name, []).append(reason)
    return reasons


def waiting(history: Iterable[Scored], rule: Keep) -> list[Scored]:
    return [each for each in history if rule.best and rule.metric not in each.metrics]


def before_nan(ordered: list[Scored]) -> dict[str, Scored]:
    """For each tensor that has NaN in the newest checkpoint, the last one in which it had none."""
    found: dict[str, Scored] = {}
    for each in ordered:
        found |= dict.fromkeys(set(ordered[-1].nan).difference(each.nan), each)
    return found


def _best(ordered: list[Scored], rule: Keep) -> list[Scored]:
    sign = 1 if rule.mode == "min" else -1
    ranked = [
        # A tie goes to the earlier step, and within a step to the later save.
        ((sign * score, each.name.step, -position), each)
        for position, each in enumerate(ordered)
        if math.isfinite(score := each.metrics.get(rule.metric or "", math.nan))
    ]
    best_of_step: dict[int, Scored] = {}
    for _, each in sorted(ranked):
        best_of_step.setdefault(each.name.step, each)
    return list(best_of_step.values())[: rule.best]


def _every_steps(steps: list[Scored], rule: Keep) -> list[Scored]:
    first_of_period: dict[int, Scored] = {}
    for each in sorted(steps, key=lambda each: each.name.step):
        if rule.every_steps and not 0 < each.name.step < rule.every_steps:
            first_of_period.setdefault(each.name.step // rule.every_steps, each)
    return list(first_of_period.values())


def _every_seconds(ordered: list[Scored], rule: Keep) -> list[Scored]:
    kept: list[Scored] = []
    for each in ordered:
        if rule.every_seconds and (not kept or each.time >= kept[-1].time + rule.every_seconds):
            kept.append(each)
    return kept
