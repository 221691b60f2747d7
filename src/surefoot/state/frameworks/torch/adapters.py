"""Chooses the adapter for each of PyTorch's objects."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.parameter import is_lazy

from surefoot.state.adapters import Leaf, Stateful
from surefoot.state.frameworks.torch import quantized
from surefoot.state.frameworks.torch.generators import GeneratorAdapter
from surefoot.state.frameworks.torch.leaves import (
    SHORTCUTS,
    is_sharded,
    sharded_leaf,
)
from surefoot.state.frameworks.torch.modules import ModuleAdapter
from surefoot.state.frameworks.torch.optimizers import (
    GradScalerAdapter,
    OptimizerAdapter,
    SchedulerAdapter,
)
from surefoot.state.frameworks.torch.tensors import (
    NAMES,
    TensorLeaf,
)
from surefoot.state.frameworks.torch.values import ValueAdapter, revive_array, revive_value
from surefoot.state.places import Refusal

__all__ = ["SHORTCUTS", "adapt", "revive_array", "revive_value"]


def adapt(value: Any) -> Leaf | Stateful | None:
    if isinstance(value, torch.Tensor):
        return _adapt_tensor(value)
    if isinstance(value, torch.nn.Module):
        return ModuleAdapter(value)
    if isinstance(value, torch.optim.Optimizer):
        # Some wrappers derive from Optimizer, but keep a state of their own design.
        stock = type(value).load_state_dict.__module__.startswith("torch.optim")
        return OptimizerAdapter(value) if stock or "param_groups" in value.state_dict() else None
    if isinstance(value, torch.Generator):
        return GeneratorAdapter(value)
    if isinstance(value, torch.utils.data.DataLoader) and not hasattr(value, "state_dict"):
        raise Refusal(
            "is a DataLoader, which does not know its position.",
            "Wrap it in surefoot.Resumable, and iterate and save that.",
        )
    if isinstance(value, (torch.dtype, torch.device, torch.Size)):
        return ValueAdapter(value, type(value).__name__)
    if any(cls.__name__ == "GradScaler" for cls in type(value).__mro__):
        return GradScalerAdapter(value)
    if any(cls.__module__ == "torch.optim.lr_scheduler" for cls in type(value).__mro__):
        return SchedulerAdapter(value)
    return None


def _adapt_tensor(tensor: Any) -> Leaf | Stateful:
    cls = type(tensor)
    if cls is not torch.Tensor:
        if is_lazy(tensor):
            raise Refusal("is a lazy parameter with no values yet.", "Run one batch through first.")
        if is_sharded(tensor):
            return sharded_leaf(tensor)
        if quantized.is_composite(tensor):
            return quantized.Composite(tensor)
        if cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise Refusal(f"is a {cls.__name__}.", "Convert it to a plain, whole tensor.")
    if tensor.is_quantized:
        if NAMES[tensor.dtype] not in ("qint8", "quint8", "qint32"):
            raise Refusal(f"is a packed {tensor.dtype} tensor.", "Dequantize it.")
        return ValueAdapter(tensor, "quantized")
    if tensor.layout is torch.strided and not tensor.is_nested:
        return TensorLeaf(tensor)
    if tensor.layout in (torch.sparse_coo, torch.sparse_csr):
        return ValueAdapter(tensor, str(tensor.layout).removeprefix("torch."))
    raise Refusal("is a nested tensor or has an unusual layout.", "Convert it to dense tensors.")
