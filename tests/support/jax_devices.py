"""Sends a JAX array down the paths that one process with only CPUs never takes."""

from surefoot.state.frameworks import jax as adapters


def saved_as_from_a_gpu(array):
    """Its bytes. A GPU's shards are not in the host's memory."""
    source = adapters._Shards(array, array.dtype.name)
    shards = [s.data for s in array.addressable_shards if s.replica_id == 0]
    source._shards = [(s[0], data) for s, data in zip(source._shards, shards)]
    return b"".join(source.chunks())


def filled_as_across_processes(array, values):
    return adapters._GlobalLeaf(array).fill(values)
