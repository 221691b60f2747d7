"""Notices NaN in the tensors that are being written, from a sample of each."""

import bisect
import collections

import numpy as np

from surefoot.codec import dtypes

_BUDGET = 128 << 10  # bytes, shared evenly by the tensors
_WIDEST = 16  # bytes in an element
_FLOATS = {name for name in dtypes.BY_NAME if "float" in name or "complex" in name}


class Sampler:
    """A diverged run has NaN nearly everywhere, so a little from each stretch of a tensor shows it.

    The samples are gathered and tested together, since a call to NumPy for each tensor would take
    a tenth as long as saving a small one does.
    """

    def __init__(self, stretches: int) -> None:
        self._size = max(1, _BUDGET // max(1, stretches) // _WIDEST) * _WIDEST
        self._samples: dict[str, bytearray] = collections.defaultdict(bytearray)
        self._owners: dict[str, list[tuple[int, str]]] = collections.defaultdict(list)

    def add(self, name: str, dtype: str, stretch: memoryview) -> None:
        samples = self._samples[dtype]
        samples += stretch[: self._size]
        self._owners[dtype].append((len(samples), name))

    def found(self) -> set[str]:
        """The names of the tensors whose samples hold NaN."""
        names = set()
        for dtype in _FLOATS & self._samples.keys():
            values = np.frombuffer(self._samples[dtype], dtypes.numpy_dtype(dtype))
            with np.errstate(invalid="ignore"):
                offsets = (np.flatnonzero(np.isnan(values)) * values.itemsize).tolist()
            first = 0
            for end, name in self._owners[dtype] if offsets else ():
                if (following := bisect.bisect_left(offsets, end)) > first:
                    names.add(name)
                first = following
        return names
