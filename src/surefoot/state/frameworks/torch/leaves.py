"""The kinds of tensor leaf that PyTorch's modules and optimizers share."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from surefoot.codec.dtypes import Array, TensorInfo
from surefoot.state.adapters import Leaf, describe
from surefoot.state.frameworks.torch.tensors import (
    NAMES,
    TensorLeaf,
    dense,
    is_ordinary,
)


def _leaf(tensor: Any) -> Leaf | None:
    return TensorLeaf(tensor) if is_ordinary(tensor) else None


SHORTCUTS = dict.fromkeys((torch.Tensor, torch.nn.Parameter), (dense, _leaf, {"from": "torch"}))


def is_sharded(tensor: Any) -> bool:
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def sharded_leaf(tensor: Any, saved: TensorInfo | None = None) -> Leaf:
    from surefoot.state.frameworks.torch.shards import DTensorLeaf

    return DTensorLeaf(tensor, saved)


class StagedLeaf(TensorLeaf):
    """A module copies what it is handed, so a copy on the device would only double its memory."""

    def like(self, array: Array) -> Any:
        return self.on_host(array)


class LiveLeaf(StagedLeaf):
    is_live = True


def signature(parameter: Any) -> str:
    return "" if is_lazy(parameter) else describe(NAMES[parameter.dtype], parameter.shape)
