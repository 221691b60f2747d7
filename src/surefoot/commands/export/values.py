"""The values to export, block by block: one checkpoint's or the mean of several, in their type."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from surefoot.codec import dtypes
from surefoot.codec.dtypes import Array
from surefoot.codec.finite import is_finite
from surefoot.errors import DamagedError, MismatchError, SurefootError
from surefoot.formats.base import Reader
from surefoot.runtime.compatibility import zip_exactly
from surefoot.runtime.wording import quoted, some

FLOATS = ("float64", "float32", "float16", "bfloat16")

# The scales and packed weights of bitsandbytes, GPTQ, AWQ, compressed-tensors, torchao and PyTorch.
_QUANTIZED_PART = re.compile(
    r"(^|[./])(quant_state|SCB|qweight|qzeros|_?(weight_)?qdata|_packed_params|W_q"
    r"|weight_(packed|scale|scale_inv))($|[./])"
)
_WEIGHT = re.compile(r"(^|[./])(weight|kernel)($|[./])|_blocks$")


class Member(NamedTuple):
    """A checkpoint that values come from."""

    reader: Reader
    keys: dict[str, str]  # its name for the tensor under each key


class MemberDamagedError(DamagedError):
    """Says which checkpoint of several is the damaged one."""

    checkpoint: str


class Values:
    def __init__(self, members: Sequence[Member], dtype: str | None, *, is_npz: bool) -> None:
        """The newest member is the first. Raises if the others do not fit it."""
        self._members = members
        reader, keys = members[0]
        self.path = reader.path
        self.stored = {key: reader.tensors[name] for key, name in keys.items()}
        self.wanted = {
            key: dtype if dtype and info.dtype in FLOATS else info.dtype
            for key, info in self.stored.items()
        }
        # A tensor whose values the format cannot hold is not among these.
        self.types = {
            key: kept for key, each in self.wanted.items() if (kept := _held_as(each, is_npz))
        }
        for member in members[1:]:
            self._require_alike(member)

    def size(self, key: str) -> int:
        return dtypes.byte_count(self.types[key], self.stored[key].shape)

    def size_to_read(self, key: str) -> int:
        return sum(reader.stored_size(keys[key]) for reader, keys in self._sources(key))

    def quantized(self) -> list[str]:
        """The keys of weights that mean nothing without their scales, and of those scales."""
        return [
            key
            for key, (dtype, shape) in self.stored.items()
            if re.match(r"q|float[48]_|u?int[24]$", dtype)
            or _QUANTIZED_PART.search(key)
            or (dtype in ("int8", "uint8") and len(shape) > 1 and _WEIGHT.search(key))
        ]

    def are_equal(self, first: str, second: str) -> bool:
        """Bit for bit. It reads no further than the first difference."""
        if self.stored[first] != self.stored[second]:
            return False
        if all(keys[first] == keys[second] for _, keys in self._members):
            return True
        pairs = zip_exactly(self.blocks(first), self.blocks(second))
        return all(np.array_equal(a, b) for a, b in pairs)

    def blocks(self, key: str) -> Iterator[Array]:
        """A tensor's bytes. None is to be trusted until the last has come."""
        streams = [_verified(reader, keys[key]) for reader, keys in self._sources(key)]
        held = dtypes.numpy_dtype(self.types[key])
        for blocks in (rows := zip_exactly(*streams)):
            try:
                with np.errstate(all="ignore"):
                    block = blocks[0] if len(blocks) == 1 else self._mean(key, blocks)
                    block = self._rounded(key, block)
            except SurefootError:
                for _ in rows:  # A wild value may be damage, which only the checksum can show.
                    pass
                raise
            yield np.ascontiguousarray(block, held).view(np.uint8)

    def _sources(self, key: str) -> Sequence[Member]:
        is_averaged = self.stored[key].dtype.startswith((*FLOATS, "complex"))
        return self._members if is_averaged else self._members[:1]

    def _mean(self, key: str, blocks: Sequence[Array]) -> Array:
        wider = {"float64": np.longdouble, "complex64": complex, "complex128": np.clongdouble}
        total: Array = blocks[0].astype(wider.get(self.stored[key].dtype, np.float64))
        for block in blocks[1:]:
            total += block
        total /= len(blocks)
        if not (finite := np.isfinite(total)).all():
            for member, block in zip_exactly(self._members, blocks):
                if np.isfinite(block[~finite]).any():
                    raise SurefootError(
                        f"The mean of {quoted(key)} is inf or NaN, where it is finite in "
                        f"{quoted(member.reader.path)}.",
                        path=self.path,
                        remedy="Leave out the checkpoints that diverged: name an earlier one as "
                        "SRC, or lower --average.",
                    )
        return total

    def _rounded(self, key: str, block: Array) -> Array:
        name = self.wanted[key]
        if block.dtype == (dtype := dtypes.numpy_dtype(name)):
            return block
        # PyTorch goes to 16 bits by way of float32, and so may round twice.
        between = block.astype(np.float32, copy=False) if dtype.itemsize == 2 else block
        result = between.astype(dtype)
        if not is_finite(result.view(np.uint8).data, name):
            lost = block[np.isfinite(block) & ~np.isfinite(result)]
            if len(lost):
                raise SurefootError(
                    f"{quoted(key)} of {quoted(self.path)} holds {float(lost[0]):.6g}, which "
                    f"overflows {name}.",
                    path=self.path,
                    remedy="Choose a --dtype with a wider range.",
                )
        return result

    def _require_alike(self, member: Member) -> None:
        theirs = {key: member.reader.tensors[name] for key, name in member.keys.items()}
        unlike = [
            key
            for key, info in self.stored.items()
            if len(self._sources(key)) > 1
            and theirs.get(key) not in [info._replace(dtype=each) for each in _kin(info.dtype)]
        ]
        unlike += [k for k, info in theirs.items() if k not in self.stored and info.dtype in FLOATS]
        if unlike:
            raise MismatchError(
                f"Cannot average {quoted(member.reader.path)} with {quoted(self.path)}: they "
                f"differ in the presence, shape or type of {some(unlike)}.",
                path=member.reader.path,
                remedy="Lower --average, or take only the model with --only.",
            )


def _kin(dtype: str) -> Sequence[str]:
    return FLOATS if dtype in FLOATS else [dtype]


def _verified(reader: Reader, name: str) -> Iterator[Array]:
    try:
        yield from reader.blocks(name)
    except DamagedError as error:
        named = MemberDamagedError(error.reason, path=error.path, remedy=error.remedy)
        named.checkpoint = reader.path
        raise named from error


def _held_as(dtype: str, is_npz: bool) -> str | None:
    """A type that the format knows and that holds every value exactly, if there is one."""
    if not dtypes.BY_NAME[dtype].width:
        return None
    dtype = dtype.removeprefix("q")
    narrow = dtype in ("bfloat16", "int4", "uint4", "int2", "uint2") or "_e" in dtype
    if not narrow if is_npz else dtypes.BY_NAME[dtype].safetensors:
        return dtype
    return None if "complex" in dtype else "float32" if "float" in dtype else "int8"
