"""The adapters of PyTorch's optimizers, and of the schedulers and scalers that drive them."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch

from surefoot.codec.dtypes import TensorInfo
from surefoot.runtime.compatibility import zip_exactly
from surefoot.state.adapters import Leaf, Stateful, describe, library_class
from surefoot.state.frameworks.torch import moments as live_moments
from surefoot.state.frameworks.torch import quantized
from surefoot.state.frameworks.torch.leaves import (
    SHORTCUTS,
    LiveLeaf,
    is_sharded,
    sharded_leaf,
    signature,
)
from surefoot.state.frameworks.torch.tensors import (
    DTYPES,
    NAMES,
    TensorLeaf,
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
# Each kind of optimizer has some of these settings, in every release of PyTorch.
_SETTINGS = ("betas", "momentum", "dampening", "alpha", "rho", "lambd", "etas", "lr_decay")
_DECOUPLED = "decoupled_weight_decay"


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


class OptimizerAdapter(Stateful):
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
        return [signature(parameter) for parameter in self._parameters]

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
            own = signature(parameter)
            if is_sharded(parameter) and key in state["state"]:
                self._moments[key] = {
                    name: sharded_leaf(parameter, info)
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
                self._moments.setdefault(key, {})[name] = LiveLeaf(old)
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


class SchedulerAdapter(Stateful):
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


class GradScalerAdapter(Stateful):
    type = "torch.GradScaler"

    def differences(self, peek: Callable[[], Any], parameters: list[str] | None) -> Iterator[str]:
        if self.state() and not peek():
            yield "saved a disabled scaler, but the target is enabled"
