"""Imports the libraries that only some formats need."""

import importlib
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
