"""Flax NNX's objects. They are pytrees too, but are filled in place, as their users expect."""

from __future__ import annotations

import sys
from typing import Any

from surefoot.state.adapters import Stateful


def adapt(value: Any) -> Stateful | None:
    nnx = sys.modules.get("flax.nnx")
    if nnx is None:
        return None
    if isinstance(value, nnx.Variable):
        return _Variable(value)
    if isinstance(value, nnx.Optimizer):
        return _Optimizer(value)
    return _Object(value) if isinstance(value, getattr(nnx, "Pytree", None) or nnx.Object) else None


class _Object(Stateful):
    grows = False
    is_pytree = True

    def state(self) -> Any:
        return sys.modules["flax.nnx"].state(self.value)

    def load(self, state: Any) -> Any:
        sys.modules["flax.nnx"].update(self.value, state)
        return self.value


class _Variable(_Object):
    transparent = True

    def state(self) -> Any:
        (value,) = sys.modules["jax"].tree_util.tree_flatten(
            self.value, is_leaf=lambda part: part is not self.value
        )[0]
        return value


class _Optimizer(_Object):
    type = "flax.optimizer.Optimizer"
