"""PyTorch's objects, and the values other than dense tensors that their states hold."""

from __future__ import annotations

import contextlib
import functools
import re
import sys
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from surefoot.codec.dtypes import Array, TensorInfo
from surefoot.runtime.compatibility import zip_exactly
from surefoot.state.adapters import Leaf, Stateful, describe, library_class
from surefoot.state.frameworks.torch import moments as live_moments
from surefoot.state.frameworks.torch import peft, quantized
from surefoot.state.frameworks.torch.generators import GeneratorAdapter
from surefoot.state.frameworks.torch.tensors import (
    DTYPES,
    NAMES,
    TensorLeaf,
    dense,
    from_array,
    is_ordinary,
)
from surefoot.state.places import Refusal

# Under these names, every optimizer keeps a tensor of its parameter's shape.
_MOMENTS = (
    "exp_avg",
    "exp_avg_sq",
    "exp_inf",
    "momentum_buffer",
    "square_avg",
    "sum",
    "ax",
    "prev",
    "max_exp_avg_sq",
    "acc_delta",
    "grad_avg",
    "variance",
)
_HOOKS = ("_state_dict_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")
# Each kind of optimizer has some of these settings, in every release of PyTorch.
_SETTINGS = ("betas", "momentum", "dampening", "alpha", "rho", "lambd", "etas", "lr_decay")
_RECOMPUTED = "_checkpoint_wrapped_module."  # This is in parameters' names, but not in a state's.
_DECOUPLED = "decoupled_weight_decay"


def adapt(value: Any) -> Leaf | Stateful | None:
    if isinstance(value, torch.Tensor):
        return _adapt_tensor(value)
    if isinstance(value, torch.nn.Module):
        return _Module(value)
    if isinstance(value, torch.optim.Optimizer):
        # Some wrappers derive from Optimizer, but keep a state of their own design.
        stock = type(value).load_state_dict.__module__.startswith("torch.optim")
        return _Optimizer(value) if stock or "param_groups" in value.state_dict() else None
    if isinstance(value, torch.Generator):
        return GeneratorAdapter(value)
    if isinstance(value, torch.utils.data.DataLoader) and not hasattr(value, "state_dict"):
        raise Refusal(
            "is a DataLoader, which does not know its position.",
            "Wrap it in surefoot.Resumable, and iterate and save that.",
        )
    if isinstance(value, (torch.dtype, torch.device, torch.Size)):
        return _Value(value, type(value).__name__)
    if any(cls.__name__ == "GradScaler" for cls in type(value).__mro__):
        return _GradScaler(value)
    if any(cls.__module__ == "torch.optim.lr_scheduler" for cls in type(value).__mro__):
        return _Scheduler(value)
    return None


def _adapt_tensor(tensor: Any) -> Leaf | Stateful:
    cls = type(tensor)
    if cls is not torch.Tensor:
        if is_lazy(tensor):
            raise Refusal("is a lazy parameter with no values yet.", "Run one batch through first.")
        if _is_sharded(tensor):
            return _sharded(tensor)
        if quantized.is_composite(tensor):
            return quantized.Composite(tensor)
        if cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise Refusal(f"is a {cls.__name__}.", "Convert it to a plain, whole tensor.")
    if tensor.is_quantized:
        if NAMES[tensor.dtype] not in ("qint8", "quint8", "qint32"):
            raise Refusal(f"is a packed {tensor.dtype} tensor.", "Dequantize it.")
        return _Value(tensor, "quantized")
    if tensor.layout is torch.strided and not tensor.is_nested:
        return TensorLeaf(tensor)
    if tensor.layout in (torch.sparse_coo, torch.sparse_csr):
        return _Value(tensor, str(tensor.layout).removeprefix("torch."))
    raise Refusal("is a nested tensor or has an unusual layout.", "Convert it to dense tensors.")


def _leaf(tensor: Any) -> Leaf | None:
    return TensorLeaf(tensor) if is_ordinary(tensor) else None


SHORTCUTS = dict.fromkeys((torch.Tensor, torch.nn.Parameter), (dense, _leaf, {"from": "torch"}))


def _is_sharded(tensor: Any) -> bool:
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def _sharded(tensor: Any, saved: TensorInfo | None = None) -> Leaf:
    from surefoot.state.frameworks.torch.shards import DTensorLeaf

    return DTensorLeaf(tensor, saved)


class _Staged(TensorLeaf):
    """A module copies what it is handed, so a copy on the device would only double its memory."""

    def like(self, array: Array) -> Any:
        return self.on_host(array)


class _Live(_Staged):
    is_live = True


class _Moment(TensorLeaf):
    """An optimizer's, which is made on its parameter's device when it is about to be filled."""

    is_live = True
    in_place = True

    def __init__(self, parameter: Any, info: TensorInfo) -> None:
        self._device, (self.dtype, self.shape) = parameter.device, info

    @functools.cached_property
    def value(self) -> Any:
        return torch.empty(self.shape, dtype=DTYPES[self.dtype], device=self._device)

    def obstacle(self) -> str | None:
        return None


@functools.lru_cache(256)
def _loads_as_usual(cls: Any) -> bool:
    names = ("state_dict", "load_state_dict", "_save_to_state_dict", "_load_from_state_dict")
    return all(getattr(cls, name).__module__.startswith("torch.nn.modules.") for name in names)


def _is_stock(module: Any) -> bool:
    """Whether its state is its own tensors, and loading one is no more than a copy into them."""
    own = vars(module)
    has_hooks = any(map(own.get, _HOOKS)) or "load_state_dict" in own or "state_dict" in own
    return not has_hooks and _loads_as_usual(module.__class__)


class _Module(Stateful):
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
                state[key] = _Staged(item) if key.startswith(theirs) else _Live(item)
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


class _Optimizer(Stateful):
    """A fresh one has no moments to match against, so it is its parameters that are checked."""

    waits = follows = True

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self.type = f"torch.optimizer.{library_class(value, 'torch.optim')}"
        self._parameters = [p for group in value.param_groups for p in group["params"]]
        self._moments: dict[Any, dict[str, Leaf]] = {}
        self._replaced: list[tuple[Any, str]] = []
        self._keeps_precision = True
        self._followed: list[Any] = []
        self._order = list(range(len(self._parameters)))  # each parameter's position when saved
        # Under FSDP 1, moments are one worker's part of a tensor, with nothing to say which part.
        marks = ("_is_flat_param", "_fsdp_flattened")
        self.per_worker = any(getattr(p, mark, False) for p in self._parameters for mark in marks)

    def state(self) -> Any:
        moments = getattr(self.value, "state", {}).values()
        for moment in (each for own in moments if isinstance(own, dict) for each in own.values()):
            if quantized.is_composite(moment):  # A fresh optimizer has none to fill.
                reason = f"keeps its moments in a {type(moment).__name__}, which could not resume."
                raise Refusal(reason, "Use an optimizer with plain tensors, or leave it out.")
        return super().state()

    def follow(self, variables: list[Any]) -> None:
        """What a `state_dict()` holds is only a view of a parameter, and so tells nothing."""
        own = set(map(id, self._parameters))
        self._followed = [
            each if id(each) in own or isinstance(each, torch.nn.Parameter) else None
            for each in variables
        ]

    def parameters(self, name_of: Callable[[Any], str]) -> list[str]:
        return [_signature(parameter) for parameter in self._parameters]

    def differences(self, peek: Callable[[], Any], parameters: list[str] | None) -> Iterator[str]:
        state = peek()
        self._moments, self._replaced = {}, []
        self._keeps_precision = bool(parameters) or not self.casts
        sizes = [len(group["params"]) for group in state["param_groups"]]
        own_sizes = [len(group["params"]) for group in self.value.param_groups]
        if sizes != own_sizes:
            yield f"saved groups of {sizes} parameters, but the target's have {own_sizes}"
            return
        own_settings = getattr(self.value, "defaults", {}).keys() & _SETTINGS
        for group in state["param_groups"] if parameters is None else ():
            if lacking := sorted(own_settings - group.keys()):
                yield f"saved another kind of optimizer, which has no {lacking[0]}"
                return
        for group, live in zip_exactly(state["param_groups"], self.value.param_groups):
            decoupled = live.get(_DECOUPLED, isinstance(self.value, torch.optim.AdamW))
            if parameters is None and group.get(_DECOUPLED, decoupled) != decoupled:
                yield (
                    f"saved an optimizer with {_DECOUPLED}={not decoupled}, so it decayed weights "
                    "in another way than the target, as Adam and AdamW do"
                )
                return
        if problem := self._find_order(state):
            yield problem
            return
        parameters = parameters and [parameters[position] for position in self._order]
        is_stock = self._is_stock()
        fillable = live_moments.unshared(self.value) if is_stock else set()
        for i, (key, parameter) in enumerate(self._keyed(state)):
            own = _signature(parameter)
            if _is_sharded(parameter) and key in state["state"]:
                self._moments[key] = {
                    name: _sharded(parameter, info)
                    for name, info in state["state"][key].items()
                    if isinstance(info, TensorInfo) and info.shape and info.dtype in DTYPES
                }
            if not own:
                continue
            if is_stock and type(parameter) in SHORTCUTS:
                self._find_live_moments(key, parameter, state["state"].get(key, {}), fillable)
            if parameters and parameters[i] not in ("", own):
                self._keeps_precision = False
                if not (self.casts and _any_float(parameters[i]) == _any_float(own)):
                    yield f"parameter {i} was {parameters[i]}, but the target's is {own}"
            elif not parameters:  # A bare `state_dict()` has only its moments to go by.
                for name, info in state["state"].get(key, {}).items():
                    shape = _moment_shape(name, tuple(parameter.shape))
                    if isinstance(info, TensorInfo) and shape not in (None, info.shape):
                        yield f"saved {name} {describe(*info)}, but parameter {i} is {own}"

    def _find_order(self, state: Any) -> str | None:
        """Says what is wrong, if the saved moments cannot be given to their own parameters."""
        self._order = []
        for number, group in enumerate(state["param_groups"]):
            start, live = len(self._order), self.value.param_groups[number]
            own: list[Any] = list(map(id, live["params"]))
            followed = self._followed[start : start + len(own)] or [None] * len(own)
            saved = [None if each is None else id(each) for each in followed]
            names, own_names = group.get("param_names", ()), live.get("param_names", ())
            if not any(saved) and names and sorted(names) == sorted(own_names):
                saved, own = names, own_names
            if (order := _positions(saved, own)) is None:
                return f"its group {number} was saved for other parameters than the target's has"
            self._order += [start + position for position in order]
        is_by_parameter = state.keys() == {"state", "param_groups"}
        if self._is_reordered() and (
            isinstance(self.value, torch.optim.LBFGS) or not is_by_parameter
        ):
            return "it was saved with its parameters in another order, on which its state depends"
        return None

    def _is_reordered(self) -> bool:
        return self._order != sorted(self._order)

    def _is_stock(self) -> bool:
        """One that loads in a way of its own may change the tensors, or keep them elsewhere too."""
        has_hooks = getattr(self.value, "_optimizer_load_state_dict_pre_hooks", None)
        is_stock = type(self.value).load_state_dict is torch.optim.Optimizer.load_state_dict
        return is_stock and not has_hooks

    def _find_live_moments(self, key: Any, parameter: Any, saved: Any, fillable: set[int]) -> None:
        """Those that exist, or belong on a device, need no second copy in the host's memory."""
        info, own = (NAMES[parameter.dtype], parameter.shape), self.value.state.get(parameter, {})
        for name in (name for name in _MOMENTS if saved.get(name) == info and parameter.numel()):
            old = own.get(name)
            is_alike = id(old) in fillable and (NAMES[old.dtype], old.shape) == info
            if is_alike and old.device == parameter.device:
                self._moments.setdefault(key, {})[name] = _Live(old)
            elif not parameter.is_meta and (name in own or not parameter.is_cpu):
                self._moments.setdefault(key, {})[name] = _Moment(parameter, saved[name])
                self._replaced.append((parameter, name))

    def kept_for(self, variables: Collection[int]) -> Iterator[Any]:
        for parameter in self._parameters:
            kept = getattr(self.value, "state", {}).get(parameter)
            if id(parameter) in variables and isinstance(kept, dict):
                yield from kept.values()

    def make_room(self) -> None:
        """Drops the moments that cannot be filled. A `state_dict()` shares their dicts."""
        state = self.value.state
        for parameter, name in self._replaced:
            if name in state.get(parameter, ()):
                state[parameter] = {k: v for k, v in state[parameter].items() if k != name}

    def template(self, parameters: list[str] | None, find: Callable[[str], Any]) -> Any:
        # A learning rate that is a tensor has to come back on its device.
        groups = self.value.param_groups
        tensors = [{k: v for k, v in group.items() if torch.is_tensor(v)} for group in groups]
        moments = {"state": self._moments} if self._moments else {}
        return {**moments, "param_groups": tensors}

    def load(self, state: Any) -> Any:
        in_place = live_moments.kept_in_place(self.value)
        with in_place if self._is_stock() else contextlib.nullcontext():
            self._load(state)
        return self.value

    def _load(self, state: Any) -> None:
        self.value.load_state_dict(self._as_own(state))
        # PyTorch casts each moment to its parameter's type, which would round a more precise one.
        for key, parameter in self._keyed(state) if self._keeps_precision else ():
            for name, saved in state["state"].get(key, {}).items():
                loaded = self.value.state.get(parameter, {}).get(name)
                both = torch.is_tensor(saved) and torch.is_tensor(loaded)
                if both and name != "step" and loaded.dtype == parameter.dtype != saved.dtype:
                    self.value.state[parameter][name] = saved.to(loaded.device)

    def _as_own(self, state: Any) -> Any:
        """The state as it would be if it had been saved with the target's order of parameters."""
        pairs = list(zip_exactly(state["param_groups"], self.value.param_groups))
        for group, live in pairs:
            if _DECOUPLED in live:  # Older releases of PyTorch do not record it.
                group.setdefault(_DECOUPLED, live[_DECOUPLED])
        if not self._is_reordered():
            return state
        for group, _ in pairs:
            group.pop("param_names", None)  # The target keeps its own.
        keys = _keys(state)
        new = {keys[position]: key for key, position in zip_exactly(keys, self._order)}
        return {**state, "state": {new.get(k, k): item for k, item in state["state"].items()}}

    def _keyed(self, state: Any) -> Iterator[tuple[Any, Any]]:
        """Each parameter, after the key that its moments were saved under."""
        keys = _keys(state)
        return zip_exactly([keys[position] for position in self._order], self._parameters)


def _keys(state: Any) -> list[Any]:
    return [key for group in state["param_groups"] for key in group["params"]]


def _positions(saved: list[Any], own: list[Any]) -> list[int] | None:
    """Where each of `own` is in `saved`. Those that are None there stand for the rest, in order."""
    if all(was in (None, now) for was, now in zip_exactly(saved, own)):
        return list(range(len(own)))
    known = {each: position for position, each in enumerate(saved) if each is not None}
    unknown = (position for position, each in enumerate(saved) if each is None)
    order = [known[each] if each in known else next(unknown, -1) for each in own]
    return order if sorted(order) == list(range(len(own))) else None


def _moment_shape(name: str, shape: tuple[int, ...]) -> tuple[int, ...] | None:
    factored = {
        "row_var": (*shape[:-1], 1),
        "col_var": (*shape[:-2], 1, *shape[-1:]),
        "exp_avg_sq_row": shape[:-1],
        "exp_avg_sq_col": (*shape[:-2], *shape[-1:]),
    }
    return shape if name in _MOMENTS else factored.get(name)


def _any_float(signature: str) -> str:
    return re.sub(r"^b?float\w+", "float", signature)


def _signature(parameter: Any) -> str:
    return "" if is_lazy(parameter) else describe(NAMES[parameter.dtype], parameter.shape)


class _Scheduler(Stateful):
    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self.type = f"torch.scheduler.{library_class(value, 'torch.optim')}"

    def differences(self, peek: Callable[[], Any], parameters: list[str] | None) -> Iterator[str]:
        """A bare `state_dict()` names no class. Releases add settings, so one in common will do."""
        settings = {key for key in self.state() if not key.startswith("_")}
        settings -= {"last_epoch", "base_lrs", "verbose"}
        is_stock = type(self.value).__module__ == "torch.optim.lr_scheduler"
        if is_stock and settings and settings.isdisjoint(peek()):
            yield f"saved another kind of scheduler, which has no {min(settings)}"


class _GradScaler(Stateful):
    type = "torch.GradScaler"

    def differences(self, peek: Callable[[], Any], parameters: list[str] | None) -> Iterator[str]:
        if self.state() and not peek():
            yield "saved a disabled scaler, but the target is enabled"


class _Value(Stateful):
    """Saved as its parts, and replaced rather than filled."""

    def __init__(self, value: Any, kind: str) -> None:
        super().__init__(value)
        self.type, self._kind = f"torch.value.{kind}", kind

    def state(self) -> Any:
        value = self.value
        if not torch.is_tensor(value):
            return tuple(value) if self._kind == "Size" else str(value).removeprefix("torch.")
        value = value.detach()
        parts = {"dtype": NAMES[value.dtype], "shape": tuple(value.shape)}
        if self._kind == "sparse_coo":
            parts.update(indices=value._indices(), values=value._values())
            return {**parts, "coalesced": value.is_coalesced()}
        if self._kind == "sparse_csr":
            parts.update(rows=value.crow_indices(), columns=value.col_indices())
            return {**parts, "values": value.values()}
        parts.update(values=value.int_repr())
        if value.qscheme() == torch.per_tensor_affine:
            return {**parts, "scale": value.q_scale(), "zero": value.q_zero_point()}
        parts.update(scale=value.q_per_channel_scales(), zero=value.q_per_channel_zero_points())
        return {**parts, "axis": value.q_per_channel_axis()}

    def differences(self, peek: Callable[[], Any], parameters: list[str] | None) -> Iterator[str]:
        if torch.is_tensor(self.value):
            saved, own = describe(peek()["dtype"], peek()["shape"]), _signature(self.value)
            if saved != own:
                yield f"saved {saved}, but the target is {own}"

    def template(self, parameters: list[str] | None, find: Callable[[str], Any]) -> Any:
        return None

    def load(self, state: Any) -> Any:
        value = revive_value(f"torch.value.{self._kind}", state)
        return value.to(self.value.device) if torch.is_tensor(self.value) else value


def revive_value(type_: str, state: Any) -> Any:
    kind = type_.removeprefix("torch.value.")
    if kind == "dtype":
        return DTYPES[state]
    if kind in ("device", "Size"):
        return getattr(torch, kind)(state)
    if kind == "sparse_coo":
        parts = state["indices"], state["values"], state["shape"]
        tensor = torch.sparse_coo_tensor(*parts, check_invariants=True)
        return tensor.coalesce() if state["coalesced"] else tensor
    if kind == "sparse_csr":
        compressed = state["rows"], state["columns"], state["values"], state["shape"]
        return torch.sparse_csr_tensor(*compressed, check_invariants=True)
    if kind == "quantized":
        parts = state["values"], state["scale"], state["zero"]
        if "axis" in state:
            return torch._make_per_channel_quantized_tensor(*parts, state["axis"])
        return torch._make_per_tensor_quantized_tensor(*parts)
    return state


def revive_array(info: TensorInfo, array: Array) -> Any:
    return from_array(info, array) if info.dtype in DTYPES else array
