"""PyTorch's values that are made anew from their parts, such as dtypes and sparse tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from surefoot.codec.dtypes import Array, TensorInfo
from surefoot.state.adapters import Stateful, describe
from surefoot.state.frameworks.torch.leaves import (
    signature,
)
from surefoot.state.frameworks.torch.tensors import (
    DTYPES,
    NAMES,
    from_array,
)


class ValueAdapter(Stateful):
    """Saved as its parts, and replaced rather than filled."""

    def __init__(self, value: Any, kind: str) -> None:
        super().__init__(value)
        self.type, self._kind = f"torch.value.{kind}", kind

    def state(self) -> Any:
        value = self.value
        if not torch.is_tensor(value):
            return tuple(value) if self._kind == "Size" else str(value).removeprefix("torch.")
        value = value.detach()
        parts = {"dtype": NAMES[value.dtype], "shape": tuple(value.shape)}
        if self._kind == "sparse_coo":
            parts.update(indices=value._indices(), values=value._values())
            return {**parts, "coalesced": value.is_coalesced()}
        if self._kind == "sparse_csr":
            parts.update(rows=value.crow_indices(), columns=value.col_indices())
            return {**parts, "values": value.values()}
        parts.update(values=value.int_repr())
        if value.qscheme() == torch.per_tensor_affine:
            return {**parts, "scale": value.q_scale(), "zero": value.q_zero_point()}
        parts.update(scale=value.q_per_channel_scales(), zero=value.q_per_channel_zero_points())
        return {**parts, "axis": value.q_per_channel_axis()}

    def differences(self, peek: Callable[[], Any], parameters: list[str] | None) -> Iterator[str]:
        if torch.is_tensor(self.value):
            saved, own = describe(peek()["dtype"], peek()["shape"]), signature(self.value)
            if saved != own:
                yield f"saved {saved}, but the target is {own}"

    def template(self, parameters: list[str] | None, find: Callable[[str], Any]) -> Any:
        return None

    def load(self, state: Any) -> Any:
        value = revive_value(f"torch.value.{self._kind}", state)
        return value.to(self.value.device) if torch.is_tensor(self.value) else value


def revive_value(type_: str, state: Any) -> Any:
    kind = type_.removeprefix("torch.value.")
    if kind == "dtype":
        return DTYPES[state]
    if kind in ("device", "Size"):
        return getattr(torch, kind)(state)
    if kind == "sparse_coo":
        parts = state["indices"], state["values"], state["shape"]
        tensor = torch.sparse_coo_tensor(*parts, check_invariants=True)
        return tensor.coalesce() if state["coalesced"] else tensor
    if kind == "sparse_csr":
        compressed = state["rows"], state["columns"], state["values"], state["shape"]
        return torch.sparse_csr_tensor(*compressed, check_invariants=True)
    if kind == "quantized":
        parts = state["values"], state["scale"], state["zero"]
        if "axis" in state:
            return torch._make_per_channel_quantized_tensor(*parts, state["axis"])
        return torch._make_per_tensor_quantized_tensor(*parts)
    return state


def revive_array(info: TensorInfo, array: Array) -> Any:
    return from_array(info, array) if info.dtype in DTYPES else array
