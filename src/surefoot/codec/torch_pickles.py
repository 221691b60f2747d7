"""The calls by which `torch.save` spells tensors, and the storages that those are views of."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from surefoot.codec.dtypes import BY_NAME
from surefoot.codec.pickles import Builder, Converter
from surefoot.codec.trees import StandIn
from surefoot.codec.unpickler import PERSISTENT, WRONG_FORM, Call
from surefoot.codec.views import View
from surefoot.codec.wire import MalformedError, RefusedError
from surefoot.runtime.compatibility import zip_exactly
from surefoot.runtime.wording import quoted

_STORAGE_TYPES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Untyped": "uint8",
    "Bool": "bool",
    "ComplexDouble": "complex128",
    "ComplexFloat": "complex64",
    "QInt8": "int8",
    "QInt32": "int32",
    "QUInt8": "uint8",
    "QUInt4x2": "uint8",
    "QUInt2x4": "uint8",
}
# These are read as bytes. The codes give each one's width, and the parts that have a byte order.
_OTHER_TYPES = {
    "complex32": "{0}u2,{0}u2",
    "bits16": "{0}u2",
    **dict.fromkeys(("float8_e8m0fnu", "float4_e2m1fn_x2", "bits8"), "u1"),
    **dict.fromkeys(("bits1x8", "bits2x4", "bits4x2"), "u1"),
}
_TYPES = {f"torch.{name}": name for name in (*BY_NAME, *_OTHER_TYPES)}
del _TYPES["torch.string"], _TYPES["torch.variant"]


class Storage(NamedTuple):
    key: str
    type: str
    size: int  # in bytes
    start: int  # The first releases saved a storage that was part of another.

    @property
    def width(self) -> int:
        return BY_NAME[self.type].width


class _Layout(NamedTuple):
    byte_order: str  # of the storages: "<" or ">"
    folder: str  # what comes before a storage's key in the name of its run


def storage_of(persistent_id: tuple[Any, ...]) -> Storage:
    try:
        tag, cls, key, _device, count, *part = persistent_id[:6]
        name = cls.name.rpartition(".")[2].removesuffix("Storage")
        start = part[0][1] if part and part[0] else 0
        if tag == "storage" and type(key) is str and type(count) is type(start) is int:
            width = BY_NAME[_STORAGE_TYPES[name]].width
            if 0 <= start <= count < 1 << 62 and len(key) < 200:
                return Storage(key, _STORAGE_TYPES[name], count * width, start * width)
    except WRONG_FORM:
        pass
    raise MalformedError("its pickle describes a storage wrongly")


def convert(raw: Any, size: int, byte_order: str, folder: str = "") -> Any:
    """The values in a pickle of `size` bytes."""
    tensors: dict[str, Callable[..., Any]] = {
        PERSISTENT: _whole_storage,
        "torch._utils._rebuild_tensor": _tensor,
        "torch._utils._rebuild_tensor_v2": _tensor,
        "torch._utils._rebuild_tensor_v3": _tensor,
        "torch._utils._rebuild_qtensor": _quantized,
    }
    layout = _Layout(byte_order, folder)
    builders = {name: functools.partial(build, layout) for name, build in tensors.items()}
    return Converter(size, {**builders, **_BUILDERS}, _TYPES).convert(raw)


def view_like(dtype: str, shape: tuple[int, ...]) -> View | None:
    """Describes a tensor of a type such as `torch.float32`. None if that type is unknown."""
    if (name := _TYPES.get(dtype)) is None:
        return None
    return View("", name, _stored(name, "<"), shape, origin="torch")


@functools.cache
def _stored(name: str, byte_order: str) -> np.dtype[Any]:
    if name in _OTHER_TYPES:
        return np.dtype(_OTHER_TYPES[name].format(byte_order))
    return np.dtype(f"{byte_order}{'c' if 'complex' in name else 'u'}{BY_NAME[name].width}")


def _whole_storage(layout: _Layout, converter: Converter, call: Call) -> View:
    storage = storage_of(call.args)
    shape, stored = (storage.size // storage.width,), _stored(storage.type, layout.byte_order)
    return View(layout.folder + storage.key, storage.type, stored, shape, origin="torch")


def _tensor(layout: _Layout, converter: Converter, call: Call) -> View:
    source, offset, shape, strides = call.args[:4]
    if source.name != PERSISTENT:
        raise TypeError
    if type(offset) is not int or not type(shape) is type(strides) is tuple:
        raise MalformedError("a tensor has an impossible shape")
    storage, rest = storage_of(source.args), call.args[6:8]
    name = storage.type
    if call.name.endswith("v3"):
        if rest[0].name not in _TYPES:
            raise RefusedError(f"a tensor has elements of type {quoted(rest[0].name)}")
        name, rest = _TYPES[rest[0].name], rest[1:]
    stored = _stored(name, layout.byte_order)
    start = storage.start + offset * stored.itemsize
    view = View(layout.folder + storage.key, name, stored, shape, strides, start, "torch")
    if rest and (bits := converter.convert(rest[0])):
        view.conjugated, view.negated = bits.get("conj") is True, bits.get("neg") is True
    return view


def _quantized(layout: _Layout, converter: Converter, call: Call) -> StandIn:
    source, _, shape, _, (_, *parameters) = call.args[:5]
    if source.args[1].name.endswith(("x2Storage", "x4Storage")):  # Several values share a byte.
        entries = {"packed": converter.convert(source), "shape": converter.convert(shape)}
    else:
        entries = {"values": _tensor(layout, converter, Call("", call.args[:4]))}
    named = zip(("scale", "zero_point", "axis"), converter.each(parameters))
    return StandIn("torch.quantized", {**entries, **dict(named)})


def _sparse(converter: Converter, call: Call) -> StandIn:
    (layout,), parts = converter.each(call.args[0].args), converter.each(call.args[1])
    if type(layout) is not str:
        raise TypeError
    if layout == "torch.sparse_coo":
        return StandIn(layout, zip(("indices", "values", "shape"), parts))
    names = "compressed_indices", "plain_indices", "values", "shape"
    return StandIn(layout, zip_exactly(names, parts))


def _meta(converter: Converter, call: Call) -> StandIn:
    return StandIn("torch.meta", zip_exactly(("dtype", "shape"), converter.each(call.args[:2])))


def _subclass(converter: Converter, call: Call) -> Any:
    """A subclass that has elements of its own becomes those. One that wraps others keeps them."""
    function, cls, args, state = call.args
    if type(args) is not tuple:
        raise TypeError
    if function.name == "torch._utils._rebuild_wrapper_subclass":
        inner = Call(cls.name)
        inner.state = state
        return converter.convert(inner)
    return converter.convert(Call(function.name, args))


def _device(converter: Converter, call: Call) -> str:
    kind, *index = call.args
    if type(kind) is not str or len(kind) > 64 or [*map(type, index)] not in ([], [int]):
        raise TypeError
    return ":".join(map(str, call.args))


def _first(converter: Converter, call: Call) -> Any:
    return converter.convert(call.args[0])


_BUILDERS: dict[str, Builder] = {
    "torch.device": _device,
    "torch.nn.parameter.Parameter": _first,
    "torch._utils._rebuild_parameter": _first,
    "torch._utils._rebuild_parameter_with_state": _first,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _first,
    "torch._utils._rebuild_device_tensor_from_numpy": _first,
    "torch._utils._rebuild_xla_tensor": _first,
    "torch._utils._rebuild_sparse_tensor": _sparse,
    "torch._utils._rebuild_meta_tensor_no_storage": _meta,
    "torch._tensor._rebuild_from_type": _subclass,
    "torch._tensor._rebuild_from_type_v2": _subclass,
}
