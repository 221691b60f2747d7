"""The adapter of a PyTorch module."""

from __future__ import annotations

import functools
import sys
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from surefoot.state.adapters import Stateful
from surefoot.state.frameworks.torch import peft, quantized
from surefoot.state.frameworks.torch.leaves import (
    LiveLeaf,
    StagedLeaf,
)
from surefoot.state.frameworks.torch.tensors import (
    is_ordinary,
)

_HOOKS = ("_state_dict_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")
_RECOMPUTED = "_checkpoint_wrapped_module."  # This is in parameters' names, but not in a state's.


@functools.lru_cache(256)
def _loads_as_usual(cls: Any) -> bool:
    names = ("state_dict", "load_state_dict", "_save_to_state_dict", "_load_from_state_dict")
    return all(getattr(cls, name).__module__.startswith("torch.nn.modules.") for name in names)


def _is_stock(module: Any) -> bool:
    """Whether its state is its own tensors, and loading one is no more than a copy into them."""
    own = vars(module)
    has_hooks = any(map(own.get, _HOOKS)) or "load_state_dict" in own or "state_dict" in own
    return not has_hooks and _loads_as_usual(module.__class__)


class ModuleAdapter(Stateful):
    """Wrappers leave no trace in the names, so a checkpoint loads with or without them."""

    type = "torch.Module"
    grows = False
    divisible = fills_gaps = True

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        parallel = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)
        compiled = getattr(sys.modules.get("torch._dynamo"), "OptimizedModule", ())
        self._outermost = value
        self._wrappers: list[str] = []
        while isinstance(value, (parallel, compiled)):
            self._wrappers.append("module" if isinstance(value, parallel) else "_orig_mod")
            value = getattr(value, self._wrappers[-1])
        self._module = value
        self._own = self._whole = value.state_dict()
        self._is_stock = False
        self._name: Callable[[str], str] = _uncompiled
        self._variables: dict[Any, Any] = {}

    def differences(self, peek: Callable[[], Any], parameters: list[str] | None) -> Iterable[str]:
        """A `state_dict()` that was taken from the same wrappers has their names, and fits too."""
        self._name, self._variables, self._own = _uncompiled, {}, self._whole
        if peft.is_peft_model(self._module):
            self._own = peft.adapter_state(self._module, self._whole, peek()) or self._whole
        if self._wrappers or any("_orig_mod" in key for key in self._own):
            saved = peek().keys()
            self._name = max(
                (_uncompiled, self._wrapped), key=lambda name: len(saved & map(name, self._own))
            )
        return ()

    def _wrapped(self, key: str) -> str:
        return ".".join(filter(None, (*self._wrappers, key)))

    def state(self) -> Any:
        state: Any = OrderedDict((self._name(key), item) for key, item in self._own.items())
        if hasattr(self._own, "_metadata"):
            state._metadata = {self._name(key): item for key, item in self._own._metadata.items()}
        return state

    def variables(self) -> dict[Any, Any]:
        if not self._variables:
            live = dict(self._module.named_parameters(remove_duplicate=False))
            live.update(self._module.named_buffers(remove_duplicate=False))
            self._variables = {self._name(key): live[key] for key in self._own if key in live}
            if self._own is not self._whole:
                by_tensor = {id(self._whole[key]): live[key] for key in self._whole if key in live}
                found = ((key, by_tensor.get(id(item))) for key, item in self._own.items())
                self._variables = {self._name(k): each for k, each in found if each is not None}
        return self._variables

    def frozen(self) -> list[list[str]]:
        """Bitsandbytes keeps a weight's scales under keys that go on from the weight's own."""
        groups: dict[str, list[str]] = {
            _uncompiled(name).replace(_RECOMPUTED, ""): []
            for name, parameter in self._module.named_parameters(remove_duplicate=False)
            if not parameter.requires_grad
        }
        for key in map(_uncompiled, self._own):
            name = key
            while name and name not in groups:
                name = name.rpartition(".")[0]
            if name:
                groups[name].append(key)
        return list(groups.values())

    def replicated(self) -> Iterator[Any]:
        """A DDP over only some of the workers does not make all equal."""
        kept = {
            id(parameter)
            for each in self._outermost.modules()
            if isinstance(each, torch.nn.parallel.DistributedDataParallel)
            and each.process_group.size() == torch.distributed.get_world_size()
            for name, parameter in each.module.named_parameters()
            if name not in each.parameters_to_ignore
        }
        for key, parameter in self._module.named_parameters(remove_duplicate=False):
            if id(parameter) in kept:
                yield from (parameter, self._own.get(key, parameter))

    def buffers(self) -> list[Any]:
        keys = (key for key, _ in self._module.named_buffers(remove_duplicate=False))
        return [self._own[key] for key in keys if key in self._own]

    def excused(self, keys: Collection[Any]) -> Collection[Any]:
        # Safetensors stores a tensor once, under one of its names.
        loaded = {id(item) for key, item in self.variables().items() if key in keys}
        return {key for key, item in self.variables().items() if id(item) in loaded}

    def template(self, parameters: list[str] | None, find: Callable[[str], Any]) -> Any:
        modules = self._module.named_modules(remove_duplicate=False)
        unusual = {self._name(name): module for name, module in modules if not _is_stock(module)}
        # Observers of quantization resize their buffers as they load.
        resizing = {
            name
            for name, module in unusual.items()
            if type(module).__module__.startswith("torch.ao.quantization")
        }
        # A module with a way of its own may change what it is handed, for all below it too.
        theirs = ("",) if self._name("") in unusual else tuple(f"{name}." for name in unusual)
        self._is_stock = not unusual
        if self._own is not self._whole:  # PEFT may compute what it saves from what it trains.
            theirs = ("",)
        state = self.state()
        for key, item in state.items():
            is_extra = key.endswith("_extra_state") and key.rpartition(".")[2] == "_extra_state"
            if is_extra or (resizing and key.rpartition(".")[0] in resizing):
                state[key] = None
            elif type(item) is torch.Tensor and is_ordinary(item):
                state[key] = StagedLeaf(item) if key.startswith(theirs) else LiveLeaf(item)
            elif is_lazy(item):
                state[key] = None
            if ".quant_state.bitsandbytes__" in key:  # This is text, whose length varies.
                state[key] = None
        return state

    def load(self, state: Any) -> Any:
        if self._own is not self._whole:
            adapter = {key: state.get(self._name(key), item) for key, item in self._own.items()}
            peft.load_adapter(self._module, adapter)
            return self.value
        tensors = {id(item) for item in self._own.values() if type(item) is torch.Tensor}
        if self._is_stock and tensors.issuperset(map(id, state.values())):
            return self.value  # Its own tensors have been filled.
        # Where nothing was loaded the module is handed its own tensor, unless that has no values.
        items = ((key, state.get(self._name(key), item)) for key, item in self._own.items())
        own: Any = OrderedDict((key, item) for key, item in items if not is_lazy(item))
        saved = getattr(state, "_metadata", {})
        metadata = getattr(self._own, "_metadata", {})
        own._metadata = {key: saved.get(self._name(key), item) for key, item in metadata.items()}
        options = {"strict": False} if len(own) < len(self._own) else {}
        with quantized.loading_scales(self._module, own, self._own):
            self._module.load_state_dict(own, **options)
        return self.value


def _uncompiled(key: str) -> str:
    if "_orig_mod" not in key:
        return key
    return ".".join(part for part in key.split(".") if part != "_orig_mod")
