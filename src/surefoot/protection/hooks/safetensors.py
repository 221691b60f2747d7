"""safetensors, which writes by path from Rust. Its other frameworks call NumPy's functions."""

from types import ModuleType

from surefoot.protection import patching, saving


@patching.on_import("safetensors.numpy", "safetensors.torch", protects="safetensors' save_file")
def _files(module: ModuleType) -> None:
    saving.protect_loader(module, "load_file", "filename")
    saving.protect_saver(
        module, "save_file", "filename", saver="safetensors", lone_file=True, makes_folders=False
    )
