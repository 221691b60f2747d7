"""A module whose frozen base is left out of its checkpoints."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from surefoot.runtime.logging import log
from surefoot.state import containers, digests, frameworks, scalars
from surefoot.state.adapters import Stateful, Wrapper
from surefoot.state.nodes import Frozen
from surefoot.state.workers import PerWorker

# Gives every worker's answer, by rank. All workers must ask at the same point.
Ask = Callable[[Any], "list[Any]"]


class Trainable(Wrapper):
    """In a state, a PyTorch module without the frozen parameters that have not changed.

    Wrap the module once its base is loaded and frozen, and give this same object to `Run.resume`
    and then to each `Run.save`. Until it has been given to `resume`, it saves the whole module.
    A checkpoint holds a digest for each parameter that it leaves out, so it loads only onto the
    same base. Onto another, it raises `MismatchError` unless `strict=False`.

    Args:
        module: A `torch.nn.Module`. Its parameters that need no gradient are read at once.

    Raises:
        TypeError: It is no PyTorch module.

    >>> import torch
    >>> base = torch.nn.Linear(100, 100).requires_grad_(False)
    >>> model = torch.nn.Sequential(base, torch.nn.Linear(100, 2))
    >>> with surefoot.Run("runs/a") as run:
    ...     state, step = run.resume({"model": surefoot.Trainable(model)})
    ...     saved = run.save(1, state).result()
    >>> sorted(saved.tensors)
    ['model/1.bias', 'model/1.weight']
    """

    def __init__(self, module: Any) -> None:
        adapter = frameworks.adapt(module) if hasattr(module, "named_parameters") else None
        if not (isinstance(adapter, Stateful) and adapter.type == "torch.Module"):
            raise TypeError(f"Trainable takes a PyTorch module, not a {type(module).__name__}.")
        self.module = module
        state = adapter.state()
        self._base = digests.of_each({k: state[k] for keys in adapter.frozen() for k in keys})
        _not_resumed.add(self)

    def _adapter(self) -> Stateful:
        adapter = frameworks.adapt(self.module)
        assert isinstance(adapter, Stateful)
        adapter.value = self
        return adapter


# One that is made anew for each save would take trained weights for the base.
_not_resumed: weakref.WeakSet[Trainable] = weakref.WeakSet()
_warned_of: weakref.WeakSet[Any] = weakref.WeakSet()  # modules


def note_resume(state: Any) -> None:
    """Lets each `Trainable` in the state's containers leave out its base from now on."""
    waiting, seen = [state], {}
    while waiting and _not_resumed:
        value = waiting.pop()
        if scalars.is_scalar(value) or id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, Trainable):
            _not_resumed.discard(value)
        elif isinstance(value, PerWorker):
            waiting.append(value.value)
        elif kind := containers.kind_of(value):
            waiting += containers.entries(value, kind).values()


def without_base(adapter: Stateful, ask: Ask | None) -> Any:
    """The state of a `Trainable`, with a `Frozen` for each entry that no worker has changed."""
    state = adapter.state()
    own = _unchanged(adapter.value, state, adapter.frozen())
    texts = {key: digest.text for key, digest in own.items()}
    answers = ask(texts) if ask else [texts]
    for key, digest in own.items():
        if all(key in answer for answer in answers):
            each = tuple(answer[key] for answer in answers)
            each = each[:1] if len(set(each)) == 1 else each
            state[key] = Frozen(digest.info, each, digest.is_shard)
    return state


def _unchanged(
    trainable: Trainable, state: Any, frozen: list[list[str]]
) -> dict[str, digests.Digest]:
    if trainable in _not_resumed:
        if trainable.module not in _warned_of:
            _warned_of.add(trainable.module)
            log.warning(
                "A Trainable that was not given to resume saves its whole module. Make it once, "
                "and give that same object to resume and to each save."
            )
        return {}
    base = trainable._base
    now = digests.of_each({key: state[key] for keys in frozen for key in keys if key in base})
    same = [keys for keys in frozen if all(key in now and now[key] == base[key] for key in keys)]
    return {key: now[key] for keys in same for key in keys}
