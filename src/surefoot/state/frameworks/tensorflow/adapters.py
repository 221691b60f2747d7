"""TensorFlow's tensors and variables. Its other objects are saved and matched as one graph."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.tensor_pb2 import TensorProto

from surefoot.codec.dtypes import BY_NAME, Array
from surefoot.codec.tensors import Source
from surefoot.codec.wire import read_varint
from surefoot.state.adapters import Leaf, Stateful, library_class
from surefoot.state.places import Refusal
from surefoot.state.sources import ArraySource, StringSource


def adapt(value: Any) -> Leaf | Stateful | None:
    if not (is_trackable(value) or isinstance(value, tf.Tensor)):
        return None
    if not tf.executing_eagerly() or (isinstance(value, tf.Tensor) and not hasattr(value, "numpy")):
        raise Refusal(
            "is part of a TensorFlow graph.", "Save and load eagerly, outside tf.function."
        )
    if isinstance(value, tf.data.Dataset):
        raise Refusal("is a dataset, which has no position.", "Save iter(dataset).")
    if isinstance(value, tf.Variable) and value.shape.is_fully_defined():
        return _Variable(value)
    return _Trackable(value) if is_trackable(value) else _Tensor(value)


def is_trackable(value: Any) -> bool:
    return isinstance(value, tf.__internal__.tracking.Trackable)


def is_optimizer(value: Any) -> bool:
    """TensorFlow's generations of optimizers share no base class."""
    return any(cls.__name__ in ("Optimizer", "OptimizerV2") for cls in type(value).__mro__)


def type_of(value: Any) -> str:
    if is_optimizer(value):
        name = library_class(value, ("tensorflow.", "tf_keras.", "keras."))
        return f"tensorflow.optimizer.{name}"
    return "tensorflow.Trackable"


def read(variable: Any) -> Any:
    # After a sparse update, an ordinary read copies the whole variable.
    plain = type(variable).__name__ in ("ResourceVariable", "UnliftedInitializerVariable")
    return variable.read_value_no_copy() if plain else variable.read_value()


def source_of(tensor: Any, frozen: bool = False) -> Source:
    """Host memory is viewed. A device's tensor is left there, to be fetched a slice at a time."""
    name = tensor.dtype.name
    if name not in BY_NAME or tensor.dtype.is_quantized:
        raise Refusal(f"has elements of type {name}.", "Convert it to numbers or strings.")
    if "CUSTOM" in tensor.device:  # A DTensor is on such a device.
        raise Refusal("is sharded over a mesh.", "Convert it to a plain, whole tensor.")
    if name == "string":
        return StringSource(np.asarray(tensor.numpy(), object))
    if name == "variant":
        return StringSource(np.array(list(_variants(tensor)), object).reshape(tensor.shape), name)
    if "CPU" in tensor.device:
        return ArraySource(np.asarray(tensor._numpy()), name, tensor.dtype.size, frozen)
    return ArraySource(tensor, name, tensor.dtype.size)


def from_array(array: Array, dtype: Any) -> Any:
    if dtype == tf.variant:
        message = TensorProto(dtype=dtype.as_datatype_enum)
        message.tensor_shape.CopyFrom(tf.TensorShape(array.shape).as_proto())
        for item in array.flat:
            message.variant_val.add().ParseFromString(item)
        return tf.io.parse_tensor(message.SerializeToString(), dtype)
    if dtype == tf.bfloat16:  # TensorFlow 2.10 has a NumPy type of its own for it.
        array = array.view(dtype.as_numpy_dtype)
    return tf.convert_to_tensor(array, dtype)


def revive_array(info: Any, array: Array) -> Any:
    return from_array(array, tf.as_dtype(info.dtype))


def _variants(tensor: Any) -> Iterator[bytes]:
    """Serialized, a tensor of variants is every element's length and then every element."""
    content = TensorProto.FromString(tf.io.serialize_tensor(tensor).numpy()).tensor_content
    lengths, position = [], 0
    for _ in range(tensor.shape.num_elements()):
        length, position = read_varint(content, position)
        lengths.append(length)
    for length in lengths:
        yield content[position : position + length]
        position += length


class _Tensor(Leaf):
    def __init__(self, value: Any) -> None:
        self.value, self.dtype, self.shape = value, value.dtype.name, tuple(value.shape)

    def source(self) -> Source:
        return source_of(self.value, frozen=True)

    def annotations(self) -> dict[str, Any]:
        return {"from": "tensorflow"}

    def like(self, array: Array) -> Any:
        with tf.device(self.value.device):
            return tf.identity(from_array(array, self.value.dtype))


class _Variable(_Tensor):
    """A leaf only where it is loaded from a tensor that is in no graph."""

    tracked = True

    def like(self, array: Array) -> Any:
        self.value.assign(from_array(array, self.value.dtype))
        return self.value


class _Trackable(Stateful):
    tracked = True

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self.per_worker = isinstance(value, (tf.random.Generator, tf.data.Iterator))

    def template(self, parameters: list[str] | None, find: Callable[[str], Any]) -> Any:
        raise Refusal("the target is a TensorFlow object, and what was saved is not")
