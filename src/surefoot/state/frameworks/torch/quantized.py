"""Weights that other libraries quantize: torchao's tensors, and bitsandbytes' scales."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
from collections.abc import Callable, Iterator
from typing import Any

import torch

from surefoot.runtime.wording import quoted
from surefoot.state.adapters import Stateful

_SETTINGS = ".settings"  # No attribute has this name.


def is_composite(value: Any) -> bool:
    """Whether it is a library's tensor that is made of others, by PyTorch's protocol for that."""
    cls = type(value)
    return hasattr(cls, "__tensor_flatten__") and not cls.__module__.startswith("torch.")


class Composite(Stateful):
    """Its inner tensors are filled. Its class and settings are the target's, and must agree."""

    grows = False

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self.type = f"torch.subclass.{type(value).__name__}"
        names, context = value.__tensor_flatten__()
        self._parts = {name: getattr(value, name) for name in names}
        self._settings = dict(_settings({"shape": value.shape, "dtype": value.dtype}, ""))
        self._settings.update(_settings(context, "."))

    def state(self) -> Any:
        return {**self._parts, _SETTINGS: self._settings}

    def differences(self, peek: Callable[[], Any], parameters: list[str] | None) -> Iterator[str]:
        for name, saved in peek()[_SETTINGS].items():
            if (own := self._settings.get(name, saved)) != saved:
                yield f"saved {name.strip('.')} {quoted(saved)}, but the target's is {quoted(own)}"

    def load(self, state: Any) -> Any:
        with torch.no_grad():
            for name, part in self._parts.items():
                if state[name] is not part:
                    part.copy_(state[name])
        return self.value


def _settings(value: Any, path: str) -> Iterator[tuple[str, str]]:
    """The plain values in it, as text. A device or a function may differ between processes."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, (dict, list, tuple)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _settings(item, f"{path}.{key}")
    elif isinstance(value, enum.Enum):
        yield path, value.name
    elif isinstance(value, (int, float, str, torch.dtype)):
        yield path, str(value)


@contextlib.contextmanager
def loading_scales(model: Any, state: dict[str, Any], own: dict[str, Any]) -> Iterator[None]:
    """Surrounds `model.load_state_dict(state)`, where `own` is the model's present state.

    A layer in 4 bits puts its scales in its state, but has no code to take them back.
    """
    loaded = []
    for path, layer in model.named_modules(remove_duplicate=False):
        if not any(cls.__module__.startswith("bitsandbytes.") for cls in type(layer).__mro__):
            continue
        weight, key = getattr(layer, "weight", None), f"{path}.weight".lstrip(".")
        # A layer in 8 bits moves its scales at its first batch, and then cannot load.
        if weight is not None and getattr(weight, "SCB", 0) is None and hasattr(layer, "state"):
            weight.SCB = layer.state.SCB
        if weight is None or getattr(weight, "quant_state", None) is None:
            continue
        keys = [f"{key}.{name}" for name in weight.quant_state.as_dict(packed=True)]
        scales = {name: state.pop(name) for name in keys if name in state}
        if key not in state:
            continue
        if state[key] is own[key] or any(scales.get(k) is own.get(k) for k in keys):
            state[key] = own[key]  # Weights and scales are of no use without each other.
        else:
            loaded.append((layer, type(weight.quant_state).from_dict(scales, weight.device)))
    yield
    for layer, quant_state in loaded:
        layer.weight.quant_state = layer.quant_state = quant_state
