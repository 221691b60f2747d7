"""Cuts a tensor of any size into blocks, in C order, which are alike for all of one shape."""

import itertools
import math
from collections.abc import Iterator

from surefoot.codec import slices
from surefoot.codec.dtypes import Array
from surefoot.codec.slices import Region

BLOCK = 1 << 21  # elements


def of_array(whole: Array) -> Iterator[Array]:
    return ((whole[box] if box else whole).reshape(-1) for box in boxes(whole.shape))


def sizes(shape: tuple[int, ...]) -> Iterator[int]:
    """How many elements each block has."""
    return (math.prod(slices.shape_of(box)) for box in boxes(shape))


def boxes(shape: tuple[int, ...]) -> Iterator[Region]:
    """Each is a run of at most `BLOCK` elements in C order."""
    if not shape:
        yield ()
    elif math.prod(shape):
        axis = next(n for n in range(len(shape)) if math.prod(shape[n + 1 :]) <= BLOCK)
        stride = BLOCK // math.prod(shape[axis + 1 :])
        inner = [slice(0, size) for size in shape[axis + 1 :]]
        for outer in itertools.product(*map(range, shape[:axis])):
            for start in range(0, shape[axis], stride):
                rows = slice(start, min(start + stride, shape[axis]))
                yield (*(slice(n, n + 1) for n in outer), rows, *inner)
