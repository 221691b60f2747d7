"""PyTorch's `DTensor`, which is also what FSDP2 makes of parameters and their moments."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np
import torch
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from surefoot.codec.dtypes import Array, TensorInfo
from surefoot.codec.slices import Extents
from surefoot.codec.tensors import Source
from surefoot.runtime.compatibility import zip_exactly
from surefoot.state.adapters import ShardedLeaf
from surefoot.state.frameworks.torch.tensors import NAMES, TensorLeaf, from_array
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
        self._spans: list[tuple[slice, ...]] = []  # where each region is in the local tensor
        if self._position is not None:
            runs = self._runs()
            self._local_shape = tuple(sum(n for _, n, _ in axis) for axis in runs)
            for box in itertools.product(*runs):
                self.regions.append(tuple((start, n) for start, n, _ in box))
                self._spans.append(tuple(slice(at, at + n) for _, n, at in box))
            is_own_shape = self._local.numel() and self.shape == value.shape
            if is_own_shape and self._local.shape != self._local_shape:
                raise Refusal("is a DTensor whose shards are not cut as its placements say.")

    def _runs(self) -> list[list[tuple[int, int, int]]]:
        """For each axis, the rows that this worker holds: start, length, and local start."""
        cuts = [
            (placement.dim % len(self.shape), getattr(placement, "split_factor", 1), axis)
            for axis, placement in enumerate(self._placements)
            if not placement.is_replicate()
        ]
        # FSDP2 over tensor parallelism uses a stride only to say that it cut second.
        if all(
            factor in (1, math.prod(self._mesh.size(a) for d, _, a in cuts[n + 1 :] if d == dim))
            for n, (dim, factor, _) in enumerate(cuts)
        ):
            sizes, start = compute_local_shape_and_global_offset(
                self.shape, self._mesh, self._placements
            )
            # An empty shard's offset may lie beyond the tensor.
            return [[(a if n else 0, n, 0)] for a, n in zip_exactly(start, sizes)]
        rows = [np.arange(length) for length in self.shape]
        for dim, factor, axis in cuts:
            groups = (_chunk(rows[dim], factor, number) for number in range(factor))
            count, own = self._mesh.size(axis), self._position[axis]
            rows[dim] = np.concatenate([_chunk(group, count, own) for group in groups])
        return [_runs_in(each) for each in rows]

    def _pieces(self, local: Any) -> list[Any]:
        return [local] if len(self._spans) == 1 else [local.detach()[s] for s in self._spans]

    def source(self) -> Source:
        if not math.prod(self.shape):
            return TensorLeaf(self._local.new_empty(self.shape)).source()
        parts = []
        for region, piece in zip_exactly(self.regions, self._pieces(self._local)):
            replica, replicas = 0, 1
            for axis, placement in enumerate(self._placements):
                if placement.is_replicate():
                    replica = replica * self._mesh.size(axis) + self._position[axis]
                    replicas *= self._mesh.size(axis)
            start = tuple(a for a, _ in region)
            parts.append(Part(start, TensorLeaf(piece).source(), replica, replicas))
        return sharded(self.dtype, self.shape, self._local.element_size(), parts)

    def annotations(self) -> dict[str, Any]:
        return {"from": "torch"}

    def obstacle(self) -> str | None:
        return TensorLeaf(self._local).obstacle()

    def fill_parts(self, arrays: list[Array]) -> Any:
        for array, piece in zip_exactly(arrays, self._pieces(self._local)):
            if piece.numel():
                TensorLeaf(piece).fill(array)
        return self.value

    def like_parts(self, arrays: list[Array]) -> Any:
        if not arrays:
            return self.value
        joined = arrays[0]
        if len(arrays) > 1:
            joined = np.empty(self._local_shape, joined.dtype)
            for span, array in zip_exactly(self._spans, arrays):
                joined[span] = array
        local = from_array(TensorInfo(self.dtype, self._local_shape), joined).to(self._local.device)
        whole = torch.empty(self.shape, device="meta")
        return DTensor.from_local(
            local, self._mesh, self._placements, shape=whole.shape, stride=whole.stride()
        )


def _chunk(rows: Array, count: int, number: int) -> Array:
    """As `torch.chunk` cuts, with empty chunks at the end."""
    length = -(-len(rows) // count)
    return rows[number * length : (number + 1) * length]


def _runs_in(rows: Array) -> list[tuple[int, int, int]]:
    if not len(rows):
        return [(0, 0, 0)]
    edges = [0, *(np.flatnonzero(np.diff(rows) != 1) + 1).tolist(), len(rows)]
    return [(int(rows[a]), b - a, a) for a, b in zip(edges, edges[1:])]
