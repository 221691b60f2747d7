"""A feature specification, and fitting what a record holds to it.

A feature of any length, such as `("int64", (None,))`, comes in a batch as a list of arrays. A
SequenceExample's feature lists stand beside its context, with the step as their first dimension.
One that shares its name with a context feature is called `name[]`.
"""

import math
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from surefoot.codec import example
from surefoot.codec.dtypes import Array
from surefoot.codec.example import Value
from surefoot.runtime.wording import cause, quoted

_DTYPES: dict[str, "np.dtype[Any]"] = {
    "bytes": np.dtype(object),
    "float32": np.dtype(np.float32),
    "int64": np.dtype(np.int64),
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_BUILT_IN = {"float": "float32", "int": "int64"}


class Misfit(Exception):
    """Says how a feature differs. The caller knows its name and its record."""


def type_name(values: Array) -> str:
    return _NAMES[values.dtype]


class Feature(NamedTuple):
    dtype: "np.dtype[Any]"
    shape: tuple[int, ...]  # -1 stands for any size.
    default: "Array | None" = None

    @property
    def fixed(self) -> bool:
        return -1 not in self.shape

    def fit(self, found: Mapping[str, Value], name: str) -> Any:
        value = found.get(name)
        if value is None and (self.fixed or name not in found):
            if self.default is None:
                raise Misfit("is missing" if name not in found else "has no values")
            return [] if self.shape == (-1, -1) else self.default.copy()
        if not isinstance(value, list):
            if self.shape == (-1, -1):
                raise Misfit("is not a feature list, which shape (None, None) is for")
            return self.shaped(self._typed(value))
        steps = [self._typed(step) for step in value]
        if self.shape == (-1, -1):
            return steps
        for number, step in enumerate(steps):
            if len(step) != (size := math.prod(self.shape[1:])):
                raise Misfit(f"has {len(step)} values in step {number}, not {size}")
        return self.shaped(np.concatenate([self._typed(None), *steps]))

    def shaped(self, values: Array) -> Array:
        try:
            return values.reshape(self.shape)
        except ValueError:
            shape = tuple(None if size < 0 else size for size in self.shape)
            raise Misfit(f"has {len(values)} values, which do not make shape {shape}") from None

    def _typed(self, values: "Array | None") -> Array:
        if values is None:
            return np.empty(0, self.dtype)
        if values.dtype != self.dtype:
            raise Misfit(f"is {type_name(values)}, not {_NAMES[self.dtype]}")
        return values


def as_found(value: Value) -> Any:
    """With no specification to give it a type, a feature that has none is an empty float32."""
    if isinstance(value, list):
        return [as_found(step) for step in value]
    return np.empty(0, np.float32) if value is None else value


def specification(features: Any) -> dict[str, Feature]:
    if not isinstance(features, Mapping) or not all(isinstance(name, str) for name in features):
        raise TypeError(
            f"features must map names to types, like {{'label': 'int64'}}, not {features!r}."
        )
    checked = {}
    for name, entry in features.items():
        try:
            checked[name] = _feature(*(entry if type(entry) in (tuple, list) else [entry]))
        except (TypeError, ValueError, Misfit) as error:
            raise TypeError(
                f"Cannot use {entry!r} for feature {quoted(name)}: {cause(error)}. Give a type, "
                "(type, shape) or (type, shape, default), like ('float32', (28, 28))."
            ) from None
    return checked


def _feature(kind: Any = None, shape: Any = (), default: Any = None, *extra: Any) -> Feature:
    name = str(getattr(kind, "__name__", kind))
    dtype = _DTYPES.get(_BUILT_IN.get(name, name))
    if dtype is None or extra:
        raise ValueError("it is too long" if extra else "the types are bytes, float32 and int64")
    sizes = shape if isinstance(shape, (tuple, list)) else [shape]
    sizes = tuple(-1 if size is None else operator.index(size) for size in sizes)
    if sizes != (-1, -1) and any(size < (1 if axis else -1) for axis, size in enumerate(sizes)):
        raise ValueError("sizes are positive, and only the first may be None, or both of two")
    feature = Feature(dtype, sizes)
    if default is None:
        return feature
    values = example.flat(default)
    if values is None:
        values = np.empty(0, dtype)
    elif values.dtype == np.int64 and dtype == np.float32:
        values = values.astype(dtype)
    if values.dtype != dtype:
        raise ValueError(f"the default is {type_name(values)}")
    if sizes == (-1, -1):
        if len(values):
            raise ValueError("the only default for this shape is []")
        return feature._replace(default=values)
    if feature.fixed and len(values) == 1:
        values = values.repeat(math.prod(sizes))
    return feature._replace(default=feature.shaped(values))
