"""safetensors, which writes by path from Rust. Its other frameworks call NumPy's functions."""

import sys
from types import ModuleType

from surefoot.protection import patching, saving


@patching.on_import("safetensors.numpy", "safetensors.torch", protects="safetensors' save_file")
def _files(module: ModuleType) -> None:
    saving.protect_loader(module, "load_file", "filename")
    own_error = sys.modules["safetensors"].SafetensorError
    traits = {"lone_file": True, "makes_folders": False, "fails_as": own_error}
    saving.protect_saver(module, "save_file", "filename", saver="safetensors", **traits)
