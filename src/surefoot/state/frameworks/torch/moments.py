"""Keeps an optimizer's tensors where they are through a load, as a captured CUDA graph needs."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from surefoot.state.frameworks.torch.tensors import TensorLeaf, is_ordinary


def unshared(optimizer: Any) -> set[int]:
    """The `id` of each of its tensors that can be overwritten with no effect on another."""
    tensors = [item for entries in _holders(optimizer).values() for item in entries.values()]
    tensors = list(filter(_can_be_filled, tensors))
    counts = collections.Counter(map(_memory_of, tensors))
    taken = _parameters_memory(optimizer)
    return {id(t) for t in tensors if counts[at := _memory_of(t)] == 1 and at not in taken}


@contextlib.contextmanager
def kept_in_place(optimizer: Any) -> Iterator[None]:
    """Surrounds `load_state_dict`, which puts new tensors in place of the optimizer's own."""
    before = {key: dict(entries) for key, entries in _holders(optimizer).items()}
    taken = _parameters_memory(optimizer)
    yield
    filled: set[Any] = set()
    for key, entries in _holders(optimizer).items():
        for name, old in before.get(key, {}).items():
            new = entries.get(name)
            if not (_can_be_filled(old) and _are_alike(old, new)) or _memory_of(old) in taken:
                continue
            if _memory_of(old) in filled:  # Groups may share one learning rate.
                if not torch.equal(_local(old), _local(new)):
                    continue
            elif old is not new:
                with torch.inference_mode(old.is_inference()), torch.no_grad():
                    _local(old).copy_(_local(new))
            filled.add(_memory_of(old))
            entries[name] = old


def _holders(optimizer: Any) -> dict[Any, dict[Any, Any]]:
    """The dicts that hold its tensors: a group by its number, and a parameter's by its `id`."""
    holders = {("group", n): group for n, group in enumerate(optimizer.param_groups)}
    for parameter, own in optimizer.state.items():
        if isinstance(own, dict):
            holders["parameter", id(parameter)] = own
    return holders


def _parameters_memory(optimizer: Any) -> set[Any]:
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    tensors = [t for p in parameters for t in (p, p.grad if p.is_leaf else None)]
    return {_memory_of(tensor) for tensor in tensors if _has_memory(tensor)}


def _local(tensor: Any) -> Any:
    """This worker's part, if it is a `DTensor`."""
    return getattr(tensor, "_local_tensor", tensor)


def _has_memory(value: Any) -> bool:
    local = _local(value)
    is_plain = type(local) in (torch.Tensor, torch.nn.Parameter) and is_ordinary(local)
    return bool(is_plain and local.numel() and local.data_ptr())


def _can_be_filled(value: Any) -> bool:
    return _has_memory(value) and not value.requires_grad and TensorLeaf(_local(value)).in_place


def _memory_of(tensor: Any) -> Any:
    return _local(tensor).device, _local(tensor).data_ptr()


def _are_alike(old: Any, new: Any) -> bool:
    def form(tensor: Any) -> Any:
        placements = getattr(tensor, "placements", None)
        return type(tensor), tensor.layout, tensor.dtype, tensor.shape, tensor.device, placements

    return torch.is_tensor(new) and bool(form(old) == form(new))
