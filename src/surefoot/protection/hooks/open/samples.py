"""Recognises a data set as it is written: small new files, named alike, in quick succession.

A draft would double the time that each takes, and a torn sample costs no training.
"""

import re
import time

_IN_A_ROW = 20
LONGEST_PAUSE_SECONDS = 0.05
_REMEMBERED = 64
_NUMBER = re.compile(r"[0-9][0-9a-f-]*")

# For each path with its numbers left out, how many such files came in a row, and when the last did.
_series: dict[str, tuple[int, float]] = {}


def _count(pattern: str) -> int:
    count, last = _series.get(pattern, (0, 0.0))
    return count if time.monotonic() - last < LONGEST_PAUSE_SECONDS else 0


def note(path: str, *, is_small: bool) -> None:
    """Hears of each new file as it is closed."""
    pattern = _NUMBER.sub("", path)
    if len(_series) > _REMEMBERED:
        _series.clear()
    _series[pattern] = (_count(pattern) + 1 if is_small else 0, time.monotonic())


def is_next(path: str) -> bool:
    """Whether a new file continues such a series. Now and then one is checked for size."""
    pattern = _NUMBER.sub("", path)
    if (count := _count(pattern)) < _IN_A_ROW or not count % _IN_A_ROW:
        return False
    _series[pattern] = (count + 1, time.monotonic())
    return True
