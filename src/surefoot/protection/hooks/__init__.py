"""The hooks, one module per library. Each is loaded when the script imports its library."""

from surefoot.protection import import_hook
from surefoot.protection.hooks import listing, standard_library
from surefoot.protection.hooks import open as open_hook

# Each module here, with the top-level packages that it hooks.
LIBRARIES = {
    "accelerate": ("accelerate",),
    "flags": ("absl",),
    "keras": ("keras", "tf_keras"),
    "lightning": ("lightning", "lightning_fabric", "pytorch_lightning"),
    "optuna": ("optuna",),
    "safetensors": ("safetensors",),
    "tensorflow": ("tensorflow", "tensorflow_estimator"),
    "tensorflow_hub": ("tensorflow_hub",),
    "torch": ("torch",),
    "torch_distributed": ("torch",),
    "torchrun": ("torch",),
    "xgboost": ("xgboost",),
    "transformers": ("huggingface_hub", "peft", "transformers"),
}


def install() -> None:
    open_hook.install()
    listing.install()
    standard_library.install()
    for hooks, packages in LIBRARIES.items():
        for package in packages:
            import_hook.before(package, lambda name=hooks: _load(name))  # type: ignore[misc]
    import_hook.replace_copies()


def _load(name: str) -> None:
    from surefoot.protection import patch

    __import__(f"{__name__}.{name}")
    patch.start()
