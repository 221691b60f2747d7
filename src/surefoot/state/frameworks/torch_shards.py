"""PyTorch's `DTensor`, which is also what FSDP2 makes of parameters and their moments."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from surefoot._zipping import zip_exactly
from surefoot.codec.dtypes import Array, TensorInfo
from surefoot.codec.slices import Extents
from surefoot.codec.tensors import Source
from surefoot.state.adapters import ShardedLeaf
from surefoot.state.frameworks.torch_tensors import NAMES, TensorLeaf, from_array
from surefoot.state.places import Refusal
from surefoot.state.sources import Part, sharded


class DTensorLeaf(ShardedLeaf):
    """With `saved`, it stands for an optimizer's tensor for `value`, which need not exist yet."""

    def __init__(self, value: Any, saved: TensorInfo | None = None) -> None:
        self.value, self._mesh, self._placements = value, value.device_mesh, value.placements
        self.dtype, self.shape = saved or (NAMES[value.dtype], tuple(value.shape))
        # A factored moment, such as Adafactor's, is not sharded as its parameter is.
        if self.shape != value.shape:
            self._placements = [Replicate()] * self._mesh.ndim
        if any(placement.is_partial() for placement in self._placements):
            raise Refusal("is a DTensor that has yet to be reduced.", "Redistribute it first.")
        with torch.no_grad():
            self._local = value.to_local()
        if type(self._local).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            if not hasattr(self._local, "wait"):
                raise Refusal(f"is a DTensor of {type(self._local).__name__}.", "Convert it.")
            self._local = self._local.wait()  # A collective is still computing it.
        self._position = self._mesh.get_coordinate()  # This is None on a worker outside the mesh.
        self.regions: list[Extents] = []
        if self._position is not None:
            sizes, start = compute_local_shape_and_global_offset(
                self.shape, self._mesh, self._placements
            )
            # An empty shard's offset may lie beyond the tensor.
            self.regions = [tuple((a if n else 0, n) for a, n in zip_exactly(start, sizes))]

    def source(self) -> Source:
        source, parts = TensorLeaf(self._local).source(), []
        for region in self.regions:
            if self._local.numel() and self._local.shape != tuple(n for _, n in region):
                raise Refusal("is a DTensor whose shards are not cut as its placements say.")
            replica, replicas = 0, 1
            for axis, placement in enumerate(self._placements):
                if placement.is_replicate():
                    replica = replica * self._mesh.size(axis) + self._position[axis]
                    replicas *= self._mesh.size(axis)
            parts.append(Part(tuple(a for a, _ in region), source, replica, replicas))
        if not math.prod(self.shape):
            return TensorLeaf(self._local.new_empty(self.shape)).source()
        return sharded(self.dtype, self.shape, self._local.element_size(), parts)

    def annotations(self) -> dict[str, Any]:
        return {"from": "torch"}

    def obstacle(self) -> str | None:
        return TensorLeaf(self._local).obstacle()

    def fill_parts(self, arrays: list[Array]) -> Any:
        for array in arrays:
            if self._local.numel():
                TensorLeaf(self._local).fill(array)
        return self.value

    def like_parts(self, arrays: list[Array]) -> Any:
        if not arrays:
            return self.value
        info = TensorInfo(self.dtype, tuple(n for _, n in self.regions[0]))
        local = from_array(info, arrays[0]).to(self._local.device)
        whole = torch.empty(self.shape, device="meta")
        return DTensor.from_local(
            local, self._mesh, self._placements, shape=whole.shape, stride=whole.stride()
        )
