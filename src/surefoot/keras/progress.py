"""The part of a checkpoint that says how far `fit` has come."""

from __future__ import annotations

import json
import random
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from surefoot.errors import MismatchError
from surefoot.keras import callback_state
from surefoot.runtime.wording import quoted
from surefoot.state.frameworks.keras import adapted_state
from surefoot.state.workers import PerWorker


class Progress:
    """How far `fit` has come, the other callbacks, and the generators that dropout draws from.

    All of it is plain values and NumPy's arrays, so that it loads whichever backend saved it.
    """

    def __init__(self, model: Any, callbacks: Iterable[Any], planned: int | None) -> None:
        self.epochs = 0  # that are complete
        self.batches = 0  # that are done of the next one
        self.passes: int | None = None  # by which the count that seeds a shuffle exceeds `epochs`
        self._planned, self._saved_planned = planned, None
        self.others = callback_state.Memories(callbacks)
        self._saved_vocabularies: list[str | None] = []
        self.saved_build = "null"
        self._model = model

    def state_dict(self) -> dict[str, Any]:
        name, keys, *rest = np.random.get_state()
        generators = {
            "python": random.getstate(),
            "numpy": (name, np.asarray(keys).tolist(), *rest),
        }
        for device, generator in self._torch_generators().items():
            generators[device] = generator.get_state().numpy().tobytes()
        is_keras_3 = hasattr(self._model, "_initial_epoch")
        build = json.dumps(self._model.get_build_config() if is_keras_3 else None, default=list)
        return {
            "epochs": self.epochs,
            "batches": self.batches,
            "passes": self.passes,
            "planned": self._planned,
            "build": build,
            "generators": PerWorker(generators),
            "callbacks": self.others.state(),
            "vocabularies": self._vocabularies(),
        }

    def has_only_averages(self) -> bool:
        is_extended = self._saved_planned == self.epochs < (self._planned or 0)
        return is_extended and self.others.has_swapped()

    def _vocabularies(self) -> list[str | None]:
        """Keras 3's are saved with the model. Keras 2's are not in TensorFlow's object graph."""
        layers = () if hasattr(self._model, "_initial_epoch") else self._model._flatten_layers()
        adapted = filter(adapted_state.is_adapted, layers)
        return [adapted_state.learnt(layer)["digest"] for layer in adapted]

    def require_same_vocabularies(self, path: str) -> None:
        if self._saved_vocabularies and self._saved_vocabularies != self._vocabularies():
            raise MismatchError(
                f"Cannot go on from {quoted(path)}: a layer of the model was adapted differently "
                "then, so the saved weights do not belong to its words or bins.",
                path=path,
                remedy="Adapt it to the same data, or give this fit a folder of its own.",
            )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.epochs, self.batches = state["epochs"], state.get("batches", 0)
        self._saved_generators = state["generators"].value
        self.saved_build, self._saved_vocabularies = state["build"], state.get("vocabularies", [])
        self._saved_planned, self.passes = state.get("planned"), state.get("passes")
        self.others.load(state.get("callbacks", {}))
        self.set_generators()

    def set_generators(self) -> None:
        """Puts them as they were saved. Reading the batches that are skipped may draw from them."""
        generators = self._saved_generators
        random.setstate(generators["python"])
        np.random.set_state(generators["numpy"])
        for device, generator in self._torch_generators().items():
            if device in generators:
                generator.set_state(generator.get_state().new_tensor(list(generators[device])))

    def _torch_generators(self) -> dict[str, Any]:
        torch = sys.modules.get("torch")
        if not (torch and isinstance(self._model, torch.nn.Module)):
            return {}
        return {str(g.device): g for g in (torch.default_generator, *torch.cuda.default_generators)}
