"""The global generators, as one entry of a state."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from surefoot.state.adapters import Stateful


class RandomState:
    """In a state, stands for the global generators of Python, NumPy and PyTorch.

    PyTorch's are included once it has been imported: the default one, and the current device's if
    that is initialised. A checkpoint that has more or fewer of them than the process still loads.
    Among several workers, each saves its own.

    >>> import random
    >>> with surefoot.Run("runs/a") as run:
    ...     _ = run.save(1, {"random": surefoot.RandomState()})
    ...     drawn = random.random()
    ...     _ = run.resume({"random": surefoot.RandomState()})
    >>> random.random() == drawn
    True
    """


class RandomStateAdapter(Stateful):
    """Its state is the live generators, each of which has an adapter that checks and loads it."""

    type = "surefoot.RandomState"
    per_worker = True
    grows = False

    def state(self) -> Any:
        generators = {"python": random, "numpy": np.random}
        if torch := sys.modules.get("torch"):
            generators["torch"] = torch.default_generator
        return generators

    def excused(self, keys: Collection[Any]) -> Collection[Any]:
        return ["torch"]

    def template(self, parameters: list[str] | None, find: Callable[[str], Any]) -> Any:
        return {"torch": _Unused(None), **self.state()}

    def load(self, state: Any) -> Any:
        return self.value


class _Unused(Stateful):
    def state(self) -> Any:
        return None

    def load(self, state: Any) -> Any:
        return None
