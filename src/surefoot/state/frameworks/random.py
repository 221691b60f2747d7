"""Python's random generators."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable
from typing import Any

from surefoot.state.adapters import Stateful


def adapt(value: Any) -> Stateful | None:
    seedable = isinstance(value, random.Random) and not isinstance(value, random.SystemRandom)
    return _Random(value) if seedable or value is random else None


class _Random(Stateful):
    type = "random.Random"
    per_worker = True

    def state(self) -> Any:
        return self.value.getstate()

    def differences(self, peek: Callable[[], Any], parameters: list[str] | None) -> Iterable[str]:
        random.Random().setstate(peek())
        return ()

    def load(self, state: Any) -> Any:
        self.value.setstate(state)
        return self.value
