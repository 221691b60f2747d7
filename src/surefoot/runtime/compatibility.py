"""`zip(..., strict=True)`, which Python 3.9 lacks."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    zip_exactly = zip
elif sys.version_info >= (3, 10):
    zip_exactly = functools.partial(zip, strict=True)
else:
    _ENDED = object()

    def zip_exactly(*columns: Iterable[Any]) -> Iterator[tuple[Any, ...]]:
        for row in itertools.zip_longest(*columns, fillvalue=_ENDED):
            if any(item is _ENDED for item in row):
                raise ValueError("zip() has arguments of different lengths")
            yield row
