"""JAX's arrays and keys. Its pytrees are containers."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from surefoot.codec.dtypes import Array, TensorInfo
from surefoot.codec.slices import Extents
from surefoot.codec.tensors import Source
from surefoot.state import elements
from surefoot.state.adapters import Leaf, ShardedLeaf, Stateful
from surefoot.state.places import Refusal
from surefoot.state.sources import ArraySource, Part, sharded


def adapt(value: Any) -> Leaf | Stateful | None:
    if isinstance(value, jax.core.Tracer):
        raise Refusal("is being traced.", "Save and load outside jit and JAX's other transforms.")
    if not isinstance(value, jax.Array | jax.ShapeDtypeStruct):
        return None
    is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
    return _Key(value) if is_key else leaf_of(value)


def leaf_of(array: Any) -> Leaf:
    return ArrayLeaf(array) if _is_local(array) else _GlobalLeaf(array)


class ArrayLeaf(Leaf):
    def __init__(self, value: Any) -> None:
        self.value, self.shape = value, tuple(value.shape)
        self.dtype = elements.name_of(value.dtype)

    def source(self) -> ArraySource:
        array, width = self.value, self.value.dtype.itemsize
        _require_values(array)
        if [device.platform for device in array.devices()] == ["cpu"]:
            # While this view lives, a function that is donated the buffer makes a new one instead.
            return ArraySource(np.asarray(array), self.dtype, width, frozen=True)
        # Nothing keeps a device's buffer from being donated, so a snapshot has to copy it.
        return ArraySource(array, self.dtype, width)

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


class _GlobalLeaf(ShardedLeaf):
    """An array on the devices of several processes."""

    def __init__(self, value: Any) -> None:
        self._plain = ArrayLeaf(value)
        self.value, self.dtype, self.shape = value, self._plain.dtype, self._plain.shape
        self._sharding = _concrete(value.sharding)
        local = self._sharding.addressable_devices_indices_map(self.shape)
        self._places = {device: self._extents(index) for device, index in local.items()}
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
        by_region = dict(zip(self.regions, arrays, strict=True))
        parts = [jax.device_put(by_region[place], device) for device, place in self._places.items()]
        # If this worker has no part, JAX has to be told the type.
        dtype = {} if parts else {"dtype": self.value.dtype}
        return jax.make_array_from_single_device_arrays(self.shape, self._sharding, parts, **dtype)

    def _extents(self, index: tuple[slice, ...]) -> Extents:
        bounds = [span.indices(length) for span, length in zip(index, self.shape, strict=True)]
        return tuple((start, stop - start) for start, stop, _ in bounds)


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
        return jax.sharding.NamedSharding(mesh, sharding.spec) if mesh and not mesh.empty else None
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
        # `eval_shape` gives a mesh without devices, so JAX is left to use the current mesh.
        sharding = sharding.spec
    return jax.device_put(value, sharding)


def _would_narrow(dtype: Any) -> bool:
    return bool(jax.dtypes.canonicalize_dtype(dtype) != dtype)


def _is_default(array: Array) -> bool:
    return bool(jax.dtypes.result_type(array.item()) == array.dtype)
