"""What a Keras layer learns in `adapt` and keeps outside its variables."""

from __future__ import annotations

import codecs
import contextlib
import hashlib
import weakref
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np

from surefoot.state.adapters import Stateful

NAME = "adapted"
# Listing a large vocabulary is slow, and a layer that is given another makes a new table.
_known: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()


def stock_classes(value: Any) -> list[str]:
    """The names of its classes that are Keras's own, the nearest first."""
    packages = ("keras", "tf_keras", "tensorflow")
    return [cls.__name__ for cls in type(value).__mro__ if cls.__module__.split(".")[0] in packages]


def is_adapted(layer: Any) -> bool:
    return not {"IndexLookup", "Discretization"}.isdisjoint(stock_classes(layer))


def learnt(layer: Any) -> dict[str, Any]:
    """Its `digest` is None if the layer has not been adapted."""
    table = getattr(layer, "lookup_table", None)
    if table is None:
        return _described(list(map(float, layer.bin_boundaries or ())), None)
    if table not in _known:
        words = _words(layer) if int(table.size()) else []
        weights = getattr(layer, "idf_weights_const", None) if words else None
        # With `pad_to_max_tokens`, there are more weights than words.
        weights = None if weights is None else np.asarray(weights)[: len(words)]
        _known[table] = _described(words, weights)
    return _known[table]


def _words(layer: Any) -> list[Any]:
    """They are bytes unless they are in UTF-8, the only text that Keras takes back."""
    if codecs.lookup(getattr(layer, "encoding", None) or "utf-8").name == "utf-8":
        with contextlib.suppress(UnicodeDecodeError):
            return list(layer.get_vocabulary())
    words, numbers = layer.lookup_table.export()[:: -1 if layer.invert else 1]
    return [each.encode() for each in _special(layer)] + list(words.numpy()[np.argsort(numbers)])


def _special(layer: Any) -> list[str]:
    masks: list[str] = [layer.mask_token] * layer._oov_start_index()
    unknowns: list[str] = [layer.oov_token] * layer.num_oov_indices
    return masks + unknowns


def _described(values: list[Any], weights: Any) -> dict[str, Any]:
    plain = [each.item() if isinstance(each, np.generic) else each for each in values]
    text = ascii((plain, None if weights is None else weights.tolist()))
    # As objects, strings are not all padded to the longest.
    array = np.array(plain, object if plain and isinstance(plain[-1], (str, bytes)) else None)
    digest = hashlib.sha256(text.encode()).hexdigest() if plain else None
    return {"digest": digest, "values": array, "idf_weights": weights}


class Adapted(Stateful):
    """A layer that has not been adapted takes it. One that has must agree.

    Whatever has been traced or built from the layer's own vocabulary would go on using that.
    """

    type = "keras.Adapted"

    def __init__(self, layer: Any) -> None:
        super().__init__(SimpleNamespace())
        self._layer = layer

    def state(self) -> Any:
        return learnt(self._layer)

    def differences(self, peek: Callable[[], Any], parameters: list[str] | None) -> Iterator[str]:
        saved, own = peek()["digest"], self.state()["digest"]
        if saved and own and saved != own:
            yield (
                "the layer was adapted differently, so the saved weights do not belong to its "
                "words or bins. Adapt it to the same data, or give it the `values` that are saved "
                "under this name"
            )

    def template(self, parameters: list[str] | None, find: Callable[[str], Any]) -> Any:
        return None

    def load(self, state: Any) -> Any:
        layer, values = self._layer, state["values"].tolist()
        if state["digest"] and not self.state()["digest"]:
            if hasattr(layer, "lookup_table"):
                if isinstance(values[-1], bytes):  # Keras knows its special words only as text.
                    values = np.array([*_special(layer), *values[len(_special(layer)) :]], object)
                layer.set_vocabulary(values, idf_weights=state["idf_weights"])
            else:
                layer.bin_boundaries = values
        return self
