"""128-bit digests, which stand in a checkpoint for frozen parameters that it does not store."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import xxhash

from surefoot.codec.dtypes import Array, TensorInfo
from surefoot.codec.tensors import Source, untie
from surefoot.runtime import threads
from surefoot.state import frameworks, scalars
from surefoot.state.adapters import Leaf, Stateful
from surefoot.state.places import Refusal
from surefoot.state.sources import BlockSource, Sharded, tie


class Digest(NamedTuple):
    """Of what this worker holds of a tensor."""

    info: TensorInfo
    text: str
    is_shard: bool = False  # If so, the digest also covers where the shard lies in the tensor.


def of_bytes(chunks: Iterable[Array]) -> str:
    digest = xxhash.xxh3_128()
    for chunk in chunks:
        digest.update(chunk.data)
    return digest.hexdigest()


def of_each(tensors: Mapping[str, Any]) -> dict[str, Digest]:
    """Leaves out those that have no values to read, such as a tensor on the meta device."""
    found: dict[str, Digest] = {}
    sources: dict[str, Source] = {}
    infos: dict[str, TensorInfo] = {}
    for key, tensor in tensors.items():
        try:
            adapter = frameworks.adapt(tensor)
            if isinstance(adapter, Leaf):
                sources[key] = adapter.source()
                infos[key] = TensorInfo(adapter.dtype, adapter.shape)
            elif isinstance(adapter, Stateful) and hasattr(tensor, "dtype"):
                found[key] = _of_composite(adapter)
        except Refusal:
            continue
    distinct, ties = untie(tie(sources))

    def add(key: str) -> None:
        found[key] = _of_source(distinct[key], infos[key])

    are_safe = all(map(_is_thread_safe, distinct.values()))
    threads.for_each(add, distinct, threads.cores() if are_safe else 1)
    return found | {key: found[first]._replace(info=infos[key]) for key, first in ties.items()}


def _is_thread_safe(source: Source) -> bool:
    parts = [part.source for part in source.parts] if isinstance(source, Sharded) else [source]
    return all(isinstance(part, BlockSource) and part.is_thread_safe for part in parts)


def _of_source(source: Source, info: TensorInfo) -> Digest:
    if not isinstance(source, Sharded) or [p.source.shape for p in source.parts] == [source.shape]:
        return Digest(info, of_bytes(source.chunks()))
    parts = [(p.start, p.source.shape, of_bytes(p.source.chunks())) for p in source.parts]
    return Digest(info, _of_description(parts), is_shard=True)


def _of_composite(adapter: Stateful) -> Digest:
    """A quantized or sparse tensor is made of other tensors, and of settings."""
    parts = adapter.state()
    tensors = {k: v for k, v in parts.items() if not _is_setting(v)}
    inner = of_each(tensors)
    if len(inner) < len(tensors):
        raise Refusal("has a part with no values.")
    described = {k: (*inner[k].info, inner[k].text) if k in inner else v for k, v in parts.items()}
    tensor = adapter.value
    info = TensorInfo(str(tensor.dtype).rpartition(".")[2], tuple(tensor.shape))
    return Digest(info, _of_description([adapter.type, sorted(described.items())]))


def _is_setting(value: Any) -> bool:
    return scalars.is_scalar(value) or isinstance(value, (dict, tuple))


def _of_description(description: Any) -> str:
    return xxhash.xxh3_128_hexdigest(ascii(description).encode())
