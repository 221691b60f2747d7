"""The hooks, one module per library. None imports its library."""

import importlib

from surefoot.protection import patching

LIBRARIES = (
    "flags",
    "keras",
    "shutil",
    "tensorflow",
    "tensorflow_hub",
    "torch",
)


def install() -> None:
    for library in LIBRARIES:
        importlib.import_module(f"{__name__}.{library}")
    patching.start()
