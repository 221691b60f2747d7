"""PyTorch: `torch.save` and `torch.load`, when given a path."""

from types import ModuleType

from surefoot.protection import patching, saving


@patching.on_import("torch.serialization", protects="torch.save")
def _serialization(module: ModuleType) -> None:
    saving.protect_loader(module, "load", "f")
    saving.protect_saver(module, "save", "f", lone_file=True, makes_folders=False)
