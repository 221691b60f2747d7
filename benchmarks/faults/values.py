"""A state whose every value tells which step, tensor and place it came from."""

import numpy as np

SMALL = 1 << 20
LARGE = 20 << 20  # Enough for Surefoot to write past the page cache.
_TENSORS = 4
_SCATTER = 1_640_531_527  # So that a library that compresses needs as much room as any other.


def state_at(step, size):
    count = size // 4 // _TENSORS
    places = np.arange(count, dtype=np.int32)
    return {f"w{n}": places * np.int32(_SCATTER + 2 * n) + step for n in range(_TENSORS)}


def is_state_at(state, step, size):
    wanted = state_at(step, size)
    return state.keys() == wanted.keys() and all(
        np.asarray(state[name]).dtype == array.dtype and np.array_equal(state[name], array)
        for name, array in wanted.items()
    )
