"""Tells whether this process is one of several workers."""

import json
import os
import sys


def detect() -> str | None:
    """What shows that there are several workers, or None. Asks nothing of the network."""
    ranks = sys.modules.get("torch.distributed")
    if ranks and ranks.is_available() and ranks.is_initialized() and ranks.get_world_size() > 1:
        return f"torch.distributed has {ranks.get_world_size()} ranks"
    # `jax.process_count()` would start JAX's backends.
    jax_state = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    if (count := getattr(jax_state, "num_processes", None) or 1) > 1:
        return f"jax.distributed has {count} processes"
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
