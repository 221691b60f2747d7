"""Which checkpoints of a history to keep."""

from collections.abc import Iterable

from surefoot.run.names import Name


def kept(good: Iterable[Name], count: int) -> set[Name]:
    """The newest `count` steps. A step that was saved again counts once, by its newest save."""
    newest_of_step = {name.step: name for name in sorted(good)}
    return set(sorted(newest_of_step.values())[-count:])
