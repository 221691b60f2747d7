"""Imports the libraries that only some formats need."""

import functools
import importlib
import os
from typing import Any

from surefoot.codec.wire import RefusedError

_EXTRAS = {"h5py": "keras", "msgpack": "jax", "tensorstore": "jax"}


def library(name: str) -> Any:
    """Raises `RefusedError` if it is not installed, since the file may well be healthy."""
    try:
        return importlib.import_module(name)
    except ImportError:
        remedy = f"Install Surefoot with its extra {_EXTRAS[name]!r}, or run `pip install {name}`."
        raise RefusedError(f"its format needs the package {name}", remedy=remedy) from None


def tensorstore() -> Any:
    """TensorStore aborts a forked process that uses it, if the parent has used it too."""
    module = library("tensorstore")
    if _first_user() != os.getpid():
        reason = "TensorStore cannot be used in a process that was forked from one that used it"
        raise RefusedError(reason, remedy="Start the process with multiprocessing's 'spawn'.")
    return module


@functools.cache
def _first_user() -> int:
    return os.getpid()
