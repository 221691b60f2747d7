"""Finds out whether every rank makes a call that a script is free to make on only some.

A collective would hang a script that calls on rank 0 alone. So the ranks sign in at the store that
their process group already has, and one verdict there holds for all, however late they come.
"""

import collections
import os
import sys

from surefoot.storage import retry

PATIENCE_SECONDS = 5.0
_GLANCE_SECONDS = 0.2  # once a call of that kind has turned out not to be made by all

_calls: collections.Counter[tuple[str, str]] = collections.Counter()
_made_by_some: set[str] = set()


def all_have_come(kind: str, subject: str) -> bool:
    """True on every rank or on none. It takes a process group of `torch.distributed`."""
    dist = sys.modules["torch.distributed"]
    store = dist.distributed_c10d._get_default_store()
    _calls[kind, subject] += 1
    restart = os.environ.get("TORCHELASTIC_RESTART_COUNT")  # torchrun's store outlives its workers.
    key = f"surefoot/{restart}/{kind}/{subject!a}/{_calls[kind, subject]}"
    store.add(f"{key}/count", 1)
    for _ in retry.attempts(_GLANCE_SECONDS if kind in _made_by_some else PATIENCE_SECONDS):
        is_full = store.add(f"{key}/count", 0) >= dist.get_world_size()
        if is_full or store.check([key]):
            break
    if store.compare_set(key, "", "all" if is_full else "some") == b"all":
        _made_by_some.discard(kind)
        return True
    _made_by_some.add(kind)
    return False
