"""Finds the user's distributed engine, of which one thing is asked: to gather bytes from all."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from surefoot.errors import SurefootError
from surefoot.runtime.wording import cause, quoted

Array = NDArray[np.int32]

# TensorFlow counts its own groups and collectives up from 1.
_TENSORFLOW_KEY = 0x5F00_0000


class _GlooError(SurefootError, RuntimeError):
    pass


class Group(NamedTuple):
    rank: int
    size: int
    # Takes as many int32s on every worker, and gives a row for each worker, in any order.
    gather: Callable[[Array], Array]


def choose(path: object, distributed: bool | None) -> Group | None:
    """The workers to save with, or None to save alone."""
    if not (detect() if distributed is None else distributed):
        return None
    if distributed is None:
        raise SurefootError(
            f"Cannot open {quoted(path)}: {detect()}.",
            path=str(path),
            remedy="Pass distributed=True on every worker to save from all together, or "
            "distributed=False to save from this process alone, on one worker or to a folder for "
            "each.",
        )
    group = find()
    if group is None and detect():
        raise SurefootError(
            f"Cannot open {quoted(path)} with distributed=True: {detect()}, but no engine joins "
            "them yet.",
            path=str(path),
            remedy="Open the Run after torch.distributed.init_process_group, "
            "jax.distributed.initialize or tf.distribute.MultiWorkerMirroredStrategy.",
        )
    return group


def find() -> Group | None:
    return _torch() or _jax() or _tensorflow()


def _torch_size() -> int:
    ranks = sys.modules.get("torch.distributed")
    joined = ranks and ranks.is_available() and ranks.is_initialized()
    return int(ranks.get_world_size()) if ranks and joined else 1


def _torch() -> Group | None:
    if (size := _torch_size()) == 1:
        return None
    import torch

    group = _gloo_beside(torch.distributed.group.WORLD)

    def gather(row: Array) -> Array:
        rows = np.empty((size, len(row)), np.int32)
        mine = torch.from_numpy(row)
        torch.distributed.all_gather([torch.from_numpy(r) for r in rows], mine, group=group)
        return rows

    return Group(torch.distributed.get_rank(), size, gather)


@functools.lru_cache(maxsize=1)
def _gloo_beside(world: Any) -> Any:
    """A group apart never pairs up with the user's collectives, and never waits for a GPU."""
    ranks = sys.modules["torch.distributed"]
    # A new group does not inherit the time that the user gave the workers to wait for each other.
    timeouts = [ranks.default_pg_timeout]
    with contextlib.suppress(AttributeError, RuntimeError):
        timeouts += [world._get_backend(device).options._timeout for device in world._device_types]
    try:
        return ranks.new_group(backend="gloo", timeout=max(timeouts))
    except RuntimeError as error:
        raise _GlooError(
            f"Cannot make the Gloo group through which the workers agree: {cause(error)}.",
            remedy="Gloo finds its own network interface, whichever NCCL uses. Set "
            "GLOO_SOCKET_IFNAME on every node to one that reaches the others, such as eth0.",
        ) from error


def _jax_size() -> int:
    # `jax.process_count()` would start JAX's backends.
    state = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    return getattr(state, "num_processes", None) or 1


def _jax() -> Group | None:
    if _jax_size() == 1:
        return None
    import jax
    from jax.experimental.multihost_utils import process_allgather

    return Group(jax.process_index(), jax.process_count(), process_allgather)


def _tensorflow() -> Group | None:
    # Known outside the strategy's scope too, and whichever resolver found the cluster.
    eager = sys.modules.get("tensorflow.python.eager.context")
    server = getattr(eager and eager.context_safe(), "_collective_ops_server_def", None)
    if server is None:
        return None
    import tensorflow as tf

    jobs = {job.name: sorted(job.tasks) for job in server.cluster.job}
    tasks = [(role, task) for role in ("chief", "worker") for task in jobs.get(role, ())]
    me = server.job_name, server.task_index
    if len(tasks) < 2 or me not in tasks:
        return None

    def gather(row: Array) -> Array:
        with tf.device(f"/job:{me[0]}/replica:0/task:{me[1]}/device:CPU:0"):
            rows = tf.raw_ops.CollectiveGatherV2(
                input=row[None],
                group_size=len(tasks),
                group_key=_TENSORFLOW_KEY,
                instance_key=_TENSORFLOW_KEY + len(row),  # One key stands for one shape.
                ordering_token=[],
            )
        return np.asarray(rows)

    return Group(tasks.index(me), len(tasks), gather)


def detect() -> str | None:
    """What shows that there are several workers, or None. Asks nothing of the network."""
    if _torch_size() > 1:
        return f"torch.distributed has {_torch_size()} ranks"
    if _jax_size() > 1:
        return f"jax.distributed has {_jax_size()} processes"
    if group := _tensorflow():
        return f"tf.distribute has {group.size} workers"
    # A size without its companion is only inherited: a batch script without `srun` is one process.
    for size, companion in (
        ("WORLD_SIZE", "RANK"),
        ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
        ("SLURM_NTASKS", "SLURM_STEP_NODELIST"),
    ):
        value = os.environ.get(size, "")
        if companion in os.environ and value.isdecimal():
            if int(value) > 1:
                return f"{size} is {value}"
            break  # Launchers nest, and the innermost decides.
    try:
        cluster = json.loads(os.environ["TF_CONFIG"])["cluster"]
        count = sum(len(cluster.get(role, ())) for role in ("chief", "master", "worker"))
    except (LookupError, ValueError, TypeError, AttributeError):
        return None
    return f"TF_CONFIG lists {count} workers" if count > 1 else None
