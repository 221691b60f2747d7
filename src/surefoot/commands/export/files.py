"""Writes tensors as safetensors, in one file or in shards, and as NumPy's archive."""

from __future__ import annotations

import json
import math
import zipfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, cast

import numpy as np

from surefoot.codec import bundle, dtypes
from surefoot.commands.export.names import Names
from surefoot.commands.export.values import Values
from surefoot.storage import Sink

Create = Callable[[str, "int | None"], AbstractContextManager[Sink]]  # from a name and a size


def write_safetensors(
    create: Create, file: str, names: Names, values: Values, metadata: dict[str, str] | None = None
) -> None:
    order = sorted(names.items(), key=lambda pair: -bundle.alignment(values.types[pair[1]]))
    layout = [
        (n, values.types[key], values.stored[key].shape, values.size(key)) for n, key in order
    ]
    header = bundle.safetensors_header(layout, metadata)
    with create(file, len(header) + sum(each[-1] for each in layout)) as sink:
        sink.write(header)
        for _, key in order:
            for block in values.blocks(key):
                sink.write(block.data)


def write_shards(create: Create, stem: str, names: Names, values: Values, largest: float) -> None:
    """As `save_pretrained` does. The file that a loader looks for is the last."""
    shards: list[Names] = []
    room = -math.inf
    for name, key in names.items():
        if not shards or values.size(key) > room:
            shards.append({})
            room = largest
        shards[-1][name] = key
        room -= values.size(key)
    places: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = stem + f"-{number:05d}-of-{len(shards):05d}" * (len(shards) > 1) + ".safetensors"
        write_safetensors(create, file, shard, values, {"format": "pt"})  # Older loaders need it.
        places |= dict.fromkeys(shard, file)
    if len(shards) > 1:
        total = {"total_size": sum(map(values.size, names.values()))}
        index = as_json({"metadata": total, "weight_map": dict(sorted(places.items()))})
        write_whole(create, f"{stem}.safetensors.index.json", index)


def as_json(value: Any) -> bytes:
    return f"{json.dumps(value, indent=2)}\n".encode()


def write_whole(create: Create, file: str, data: bytes) -> None:
    with create(file, len(data)) as sink:
        sink.write(data)


def write_npz(create: Create, file: str, names: Names, values: Values) -> None:
    with create(file, None) as sink, zipfile.ZipFile(cast(Any, _Stream(sink)), "w") as archive:
        for name, key in names.items():
            shape, descr = values.stored[key].shape, dtypes.numpy_dtype(values.types[key]).str
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                header = {"descr": descr, "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(member, header)
                for block in values.blocks(key):
                    member.write(block.data)


class _Stream:
    """As much of a file as `zipfile` needs, when it cannot seek."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink

    def write(self, data: bytes) -> int:
        self._sink.write(data)
        return len(data)

    def flush(self) -> None:
        pass
