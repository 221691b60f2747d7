"""Saves a state with a real `Run`, or in memory for a test that looks inside or counts reads."""

import json
import tempfile

import numpy as np
import pytest

import surefoot
from surefoot.codec.dtypes import TensorInfo, numpy_dtype
from surefoot.state import Captured, Snapshotter, capture, restore

_SCRATCH = tempfile.TemporaryDirectory()


def checkpoint_of(state):
    with surefoot.Run(tempfile.mkdtemp(dir=_SCRATCH.name), background=False) as run:
        return run.save(1, state).result()


def round_trip(state, into=None):
    return checkpoint_of(state).load(into)


class InMemory:
    """A checkpoint with no files. `save` makes one, and holds every source to its contract."""

    path = "runs/test/ckpt-1"

    def __init__(self, tree, arrays):
        self.tree = json.loads(json.dumps(tree, allow_nan=False, ensure_ascii=False).encode())
        self.arrays = arrays
        self.tensors = {
            name: TensorInfo("string" if array.dtype == object else array.dtype.name, array.shape)
            for name, array in arrays.items()
        }
        self.reads = []

    def load(self, *into):
        return restore(self, *into)

    def read(self, names):
        self.reads.append(list(names))
        return {name: self.arrays[name].copy() for name in self.reads[-1]}


def gather(source):
    if source.dtype == "string":
        items = [item for chunk in source.chunks() for item in chunk]
        assert all(type(item) is bytes for item in items)
        return np.array(items, object).reshape(source.shape)
    data = bytearray()
    for chunk in source.chunks():
        assert chunk.dtype == np.uint8 and chunk.ndim == 1 and chunk.flags.c_contiguous
        assert chunk.size <= 16 << 20 or not chunk.flags.owndata
        data += chunk.tobytes()
    return np.frombuffer(data, numpy_dtype(source.dtype)).reshape(source.shape)


def uncopied(state):
    """What a save takes from `state`: its `tree`, and `tensors` that still point into it."""
    return capture(state)


def chunks_of(array):
    """The pieces in which a save writes it."""
    return capture(array).tensors["value"].chunks()


class Snapshots:
    """Copies states as a background save does, into a buffer that it reuses."""

    def __init__(self):
        self._snapshotter = Snapshotter()

    def take(self, state):
        return self._snapshotter.take(capture(state))

    def release(self):
        self._snapshotter.release()


def snapshot_of(state):
    return Snapshots().take(state)


def save(state):
    captured = state if isinstance(state, Captured) else capture(state)
    assert captured.tree is not None
    return InMemory(captured.tree, {name: gather(s) for name, s in captured.tensors.items()})


def mismatch(stored, into):
    """The error's message, having checked that nothing was read."""
    with pytest.raises(surefoot.MismatchError) as caught:
        stored.load(into)
    assert stored.reads == []
    assert stored.path in str(caught.value)
    return str(caught.value)


class Holder:
    """Hands out its live insides, and clears them before it loads."""

    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state.clear()
        self.state.update(state)
