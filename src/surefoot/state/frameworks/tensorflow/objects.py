"""What one of TensorFlow's trackable objects holds: children, values and slots."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python.checkpoint import saveable_compat
from tensorflow.python.trackable.trackable_utils import SERIALIZE_TO_TENSORS_NAME

from surefoot.runtime.wording import cause
from surefoot.state import graphs
from surefoot.state.frameworks.tensorflow.adapters import read
from surefoot.state.places import Refusal


class Value(NamedTuple):
    """Tensors that are loaded together, keyed by how their names end."""

    attributes: dict[str, str]
    dtypes: dict[str, Any]
    read: Callable[[str], Any]
    load: Callable[[list[Any]], Any]


def children(item: Any) -> dict[str, Any]:
    try:
        return dict(tf.train.TrackableView.children(item))
    except ValueError as error:
        # A list or dict was changed in a way that TensorFlow cannot follow.
        raise Refusal(f"is something that TensorFlow cannot track: {cause(error)}") from None


def generators(item: Any) -> dict[str, Any]:
    """A Keras layer's random state, which TensorFlow's own checkpoints leave out."""
    if is_keras_3(item):
        return {f"_seed_{i}": g.state for i, g in enumerate(getattr(item, "_seed_generators", ()))}
    generator = getattr(item, "_random_generator", None)
    stateful = getattr(generator, "_rng_type", None) == "stateful"
    return {"_random_generator": generator} if stateful else {}


def is_keras_3(item: Any) -> bool:
    return any(cls.__name__ == "KerasSaveable" for cls in type(item).__mro__)


def variable_in(item: Any) -> Any:
    """The item if it is a variable, the one that it wraps if it is Keras 3's, or None."""
    if isinstance(item, tf.Variable):
        return item
    wraps = any(
        cls.__module__ == "keras.src.backend.common.variables" for cls in type(item).__mro__
    )
    return item.value if wraps else None


def values(item: Any) -> list[Value]:
    if isinstance(item, tf.train.experimental.PythonState):
        return [
            _single(
                "py_state",
                tf.string,
                lambda: tf.constant(item.serialize()),
                lambda tensor: item.deserialize(tensor.numpy()),
            )
        ]
    variable = variable_in(item)
    # A distributed variable's own saveable knows how to load it in any replica's context.
    if variable is not None and not hasattr(variable, "distribute_strategy"):
        return [_single(graphs.VALUE, variable.dtype, lambda: read(variable), variable.assign)]
    if variable is not None:
        item = variable
    try:
        factories = tf.__internal__.tracking.saveable_objects_from_trackable(item)
        return [_from_factory(item, name, factory) for name, factory in factories.items()]
    except tf.errors.OpError as error:  # An iterator over a Python generator raises this.
        raise Refusal(f"has state that TensorFlow cannot save: {error.message}") from None


def slots(optimizer: Any, variables: Iterable[Any]) -> Iterator[tuple[Any, str, Any]]:
    """Each variable, slot name and slot of an optimizer from before Keras 2.11, or a legacy one."""
    if not hasattr(type(optimizer), "get_slot_names"):
        return
    candidates = [variable for variable in variables if isinstance(variable, tf.Variable)]
    for name in optimizer.get_slot_names():
        for variable in candidates:
            try:
                slot = optimizer.get_slot(variable, name)
            except (AttributeError, KeyError):
                continue
            if slot is not None:
                yield variable, name, slot


def _single(name: str, dtype: Any, get: Callable[[], Any], put: Callable[[Any], Any]) -> Value:
    return Value({name: name}, {name: dtype}, lambda _: get(), lambda tensors: put(*tensors))


def _from_factory(item: Any, name: str, factory: Any) -> Value:
    if name == SERIALIZE_TO_TENSORS_NAME:
        name = saveable_compat.get_saveable_name(item) or ""
    start = graphs.escape(name)
    saveable = factory(name=graphs.ATTRIBUTES + start) if callable(factory) else factory
    if isinstance(saveable, tf.Variable):
        return _single(start, saveable.dtype, lambda: read(saveable), saveable.assign)
    if any(spec.slice_spec for spec in saveable.specs):
        raise Refusal("is a sharded variable.", "Convert it to a plain, whole one.")
    specs = {spec.name.removeprefix(graphs.ATTRIBUTES): spec for spec in saveable.specs}
    return Value(
        {name: start} if name else {ending: ending for ending in specs},
        {ending: spec.dtype for ending, spec in specs.items()},
        lambda ending: tf.convert_to_tensor(specs[ending].tensor),
        lambda tensors: saveable.restore(tensors, None),
    )
