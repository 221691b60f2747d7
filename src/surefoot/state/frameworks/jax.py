"""JAX's arrays and keys. Its pytrees are containers."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, SingleDeviceSharding

from surefoot.codec.dtypes import Array, TensorInfo
from surefoot.codec.slices import Extents
from surefoot.codec.tensors import Source
from surefoot.runtime.compatibility import zip_exactly
from surefoot.state import elements
from surefoot.state.adapters import Leaf, ShardedLeaf, Stateful
from surefoot.state.places import Refusal
from surefoot.state.sources import ArraySource, BlockSource, Index, Part, sharded


def adapt(value: Any) -> Leaf | Stateful | None:
    if isinstance(value, jax.core.Tracer):
        raise Refusal("is being traced.", "Save and load outside jit and JAX's other transforms.")
    if not isinstance(value, (jax.Array, jax.ShapeDtypeStruct)):
        return None
    is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
    return _Key(value) if is_key else leaf_of(value)


def leaf_of(array: Any) -> Leaf:
    return ArrayLeaf(array) if _is_local(array) else _GlobalLeaf(array)


class ArrayLeaf(Leaf):
    def __init__(self, value: Any) -> None:
        self.value, self.shape = value, tuple(value.shape)
        self.dtype = elements.name_of(value.dtype)

    def source(self) -> BlockSource:
        array, width = self.value, self.value.dtype.itemsize
        _require_values(array)
        if len(array.devices()) > 1:
            return _Shards(array, self.dtype)
        if [device.platform for device in array.devices()] == ["cpu"]:
            # While this view lives, a function that is donated the buffer makes a new one instead.
            return ArraySource(np.asarray(array), self.dtype, width, frozen=True)
        return _Shards(array, self.dtype)

    def annotations(self) -> dict[str, Any]:
        return {"from": "jax"}

    def obstacle(self) -> str | None:
        if _would_narrow(self.value.dtype):
            return f"JAX would narrow this {self.dtype}; turn on jax_enable_x64"
        return None

    def like(self, array: Array) -> Any:
        # A Python number stays weakly typed, and so does not widen what it is multiplied with.
        weak = self.value.weak_type and not self.shape and array.dtype.kind in "ifc"
        return _placed(array.item() if weak and _is_default(array) else array, self.value)


class _Shards(BlockSource):
    """Puts each block together from the devices that hold it.

    Indexing the array itself would gather all of it for every block, or be refused.
    """

    def __init__(self, array: Any, dtype: str) -> None:
        super().__init__(dtype, tuple(array.shape), array.dtype.itemsize, viewed=False)
        self._dtype = array.dtype
        # Nothing keeps a device's buffer from being donated, so a snapshot has to copy it.
        self.frozen = all(device.platform == "cpu" for device in array.devices())
        self._shards = [
            (_extents(shard.index, array.shape), np.asarray(data) if self.frozen else data)
            for shard in array.addressable_shards
            if shard.replica_id == 0 or len(array.devices()) == 1
            for data in [shard.data]
        ]

    def read(self, index: Index) -> Array:
        spans = [slice(at, at + 1) if isinstance(at, int) else at for at in index]
        box = _extents((*spans, *[slice(None)] * (len(self._extent) - len(spans))), self._extent)
        block = np.empty([length for _, length in box], self._dtype)
        for extents, data in self._shards:
            starts = [max(one[0], other[0]) for one, other in zip(box, extents)]
            stops = [min(sum(one), sum(other)) for one, other in zip(box, extents)]
            if all(start < stop for start, stop in zip(starts, stops)):
                here, there = (
                    tuple(slice(a - at, b - at) for a, b, (at, _) in zip(starts, stops, origin))
                    for origin in (box, extents)
                )
                if (part := _fetch(data, there)).shape == block.shape:
                    return part.ravel().view(np.uint8)
                block[here] = part
        return block.ravel().view(np.uint8)


def _fetch(data: Any, spans: tuple[slice, ...]) -> Array:
    is_whole = all(span.stop - span.start == length for span, length in zip(spans, data.shape))
    if is_whole or isinstance(data, np.ndarray) or "host" in (data.sharding.memory_kind or ""):
        return np.asarray(np.asarray(data)[spans])
    # One device's array cannot be sliced while a mesh of several is current.
    has_mesh = hasattr(jax, "set_mesh") and not jax.sharding.get_abstract_mesh().empty
    with jax.set_mesh(None) if has_mesh else contextlib.nullcontext():
        return np.asarray(data[spans])


def _extents(index: tuple[slice, ...], shape: tuple[int, ...]) -> Extents:
    bounds = [span.indices(length) for span, length in zip(index, shape)]
    return tuple((start, stop - start) for start, stop, _ in bounds)


class _GlobalLeaf(ShardedLeaf):
    """An array on the devices of several processes."""

    def __init__(self, value: Any) -> None:
        self._plain = ArrayLeaf(value)
        self.value, self.dtype, self.shape = value, self._plain.dtype, self._plain.shape
        self._sharding = _concrete(value.sharding)
        local = self._sharding.addressable_devices_indices_map(self.shape)
        self._places = {device: _extents(index, self.shape) for device, index in local.items()}
        self.regions = list(dict.fromkeys(self._places.values()))

    def source(self) -> Source:
        _require_values(self.value)
        width = self.value.dtype.itemsize
        if not self.value.size:
            return ArraySource(np.empty(self.shape, self.value.dtype), self.dtype, width)
        cuts = self.value.size // math.prod(self._sharding.shard_shape(self.shape))
        parts = [
            Part(
                tuple(start for start, _ in self._places[shard.device]),
                ArrayLeaf(shard.data).source(),
                shard.replica_id,
                len(self._sharding.device_set) // cuts,
            )
            for shard in self.value.addressable_shards
        ]
        return sharded(self.dtype, self.shape, width, parts)

    def annotations(self) -> dict[str, Any]:
        return self._plain.annotations()

    def obstacle(self) -> str | None:
        return self._plain.obstacle()

    def like_parts(self, arrays: list[Array]) -> Any:
        by_region = dict(zip_exactly(self.regions, arrays))
        kind = self._sharding.memory_kind
        parts = [
            jax.device_put(by_region[place], SingleDeviceSharding(device, memory_kind=kind))
            for device, place in self._places.items()
        ]
        # If this worker has no part, JAX has to be told the type.
        dtype = {} if parts else {"dtype": self.value.dtype}
        return jax.make_array_from_single_device_arrays(self.shape, self._sharding, parts, **dtype)


class _Key(Stateful):
    type = "jax.value.key"
    grows = False

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self.per_worker = _is_local(value)

    def state(self) -> Any:
        _require_values(self.value)
        return {"impl": self.value.dtype._impl.name, "data": jax.random.key_data(self.value)}

    def differences(self, peek: Callable[[], Any], parameters: list[str] | None) -> Iterator[str]:
        saved, own = peek()["impl"], self.value.dtype._impl.name
        if saved != own:
            yield f"saved a {saved} key, but the target is a {own} key"

    def template(self, parameters: list[str] | None, find: Callable[[str], Any]) -> Any:
        shape = (*self.value.shape, *self.value.dtype._impl.key_shape)
        sharding = None if self.per_worker else self.value.sharding
        return {"impl": "", "data": jax.ShapeDtypeStruct(shape, np.uint32, sharding=sharding)}

    def load(self, state: Any) -> Any:
        key = jax.random.wrap_key_data(state["data"], impl=self.value.dtype._impl)
        return _placed(key, self.value) if self.per_worker else key


def revive_value(type_: str, state: Any) -> Any:
    return jax.random.wrap_key_data(state["data"], impl=state["impl"])


def revive_array(info: TensorInfo, array: Array) -> Any:
    return array if _would_narrow(array.dtype) else jax.device_put(array)


def _concrete(sharding: Any) -> Any:
    """`eval_shape` gives a mesh without devices. The current mesh has them."""
    if isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        mesh = getattr(jax.sharding, "get_mesh", lambda: None)()
        if not mesh or mesh.empty:
            return None
        return NamedSharding(mesh, sharding.spec, memory_kind=sharding.memory_kind)
    return sharding


def _is_local(array: Any) -> bool:
    return bool(getattr(_concrete(array.sharding), "is_fully_addressable", True))


def _require_values(array: Any) -> None:
    if isinstance(array, jax.ShapeDtypeStruct):
        raise Refusal("is a ShapeDtypeStruct, which has no values.", "Save the array itself.")
    if array.is_deleted():
        raise Refusal("was donated or deleted.", "Save the state that the last step returned.")


def _placed(value: Any, target: Any) -> Any:
    """An array that was free to move between devices stays so."""
    sharding: Any = target.sharding if getattr(target, "committed", True) else None
    if isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        sharding = _concrete(sharding) or sharding.spec  # JAX says what is wrong with the last.
    return jax.device_put(value, sharding)


def _would_narrow(dtype: Any) -> bool:
    return bool(jax.dtypes.canonicalize_dtype(dtype) != dtype)


def _is_default(array: Array) -> bool:
    return bool(jax.dtypes.result_type(array.item()) == array.dtype)
