"""safetensors, which reads and writes by path from Rust. Its other frameworks call NumPy's."""

import sys
from types import ModuleType
from typing import Any

from surefoot.protection import calls, import_hook, patch, path_saver, sets
from surefoot.protection.stage import recovery


@patch.on_import("safetensors", protects="safetensors' safe_open and load_file")
def _package(module: ModuleType) -> None:
    """Its files have no checksums, so only a seal can check one. `load_file` calls `safe_open`."""
    original = module.safe_open

    class Checked(type):
        """The original is a class that cannot be extended, and scripts use it as a type."""

        def __call__(cls, filename: Any, *args: Any, **kwargs: Any) -> Any:
            def attempt() -> Any:
                newest = recovery.readable(filename)
                sets.require_file(newest)
                return original(newest, *args, **kwargs)

            return calls.load(filename, attempt)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, original)

    checked = Checked("safe_open", (), {"__doc__": original.__doc__, "__wrapped__": original})
    vars(module)["safe_open"] = import_hook.replacements[id(original)] = checked


@patch.on_import("safetensors.numpy", "safetensors.torch", protects="safetensors' save_file")
def _files(module: ModuleType) -> None:
    own_error = sys.modules["safetensors"].SafetensorError
    traits = {"lone_file": True, "makes_folders": False, "fails_as": own_error}
    path_saver.protect_saver(module, "save_file", "filename", saver="safetensors", **traits)
