"""PyTorch's generators. The default one brings the current device's, which drives dropout."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch

from surefoot.state.adapters import Stateful

_DEVICES = ("cuda", "xpu", "mps")


class GeneratorAdapter(Stateful):
    """Its state is one tensor, or with a device's, a dict of tensors by the type of device."""

    type = "torch.Generator"
    per_worker = True

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self._is_default = value is torch.default_generator
        self._saved_devices: list[str] | None = None

    def state(self) -> Any:
        devices = {
            name: module.get_rng_state()
            for name, module in self._devices().items()
            if getattr(module, "is_initialized", module.is_available)()
        }
        own = self.value.get_state()
        return {"cpu": own, **devices} if devices else own

    def differences(self, peek: Callable[[], Any], parameters: list[str] | None) -> Iterable[str]:
        saved = peek()
        self._saved_devices = list(saved) if isinstance(saved, dict) else None
        return ()

    def template(self, parameters: list[str] | None, find: Callable[[str], Any]) -> Any:
        own = self.value.get_state()
        if self._saved_devices is None:
            return own
        return {**dict.fromkeys(self._saved_devices), "cpu": own}

    def load(self, state: Any) -> Any:
        states = state if isinstance(state, dict) else {"cpu": state}
        self.value.set_state(states["cpu"].clone())  # `set_state` ignores a view's offset.
        for name, module in self._devices().items():
            if name in states and module.is_available():
                # Reading initialises the device. If that came later, so would the script's seed.
                module.get_rng_state()
                module.set_rng_state(states[name].clone())
        return self.value

    def _devices(self) -> dict[str, Any]:
        modules = {name: getattr(torch, name, None) for name in _DEVICES if self._is_default}
        needed = ("get_rng_state", "is_available")
        return {n: m for n, m in modules.items() if all(hasattr(m, each) for each in needed)}
