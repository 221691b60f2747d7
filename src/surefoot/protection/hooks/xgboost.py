"""XGBoost, which writes by path from C++. Its scikit-learn models save through `Booster`."""

import os
from types import ModuleType
from typing import Any

from surefoot.protection import destinations, patch, path_saver


@patch.on_import("xgboost.core", protects="XGBoost's save_model")
def _booster(module: ModuleType) -> None:
    path_saver.protect_loader(module.Booster, "load_model", "fname")
    traits = {"lone_file": True, "makes_folders": False, "fails_as": module.XGBoostError}
    path_saver.protect_saver(module.Booster, "save_model", "fname", saver="XGBoost", **traits)
    for method in ("load_model", "save_model"):
        patch.map_argument(module.Booster, method, "fname", _expanded)


def _expanded(path: Any) -> Any:
    """XGBoost is the one saver that takes `~` for the home folder."""
    text = destinations.local_text(path)
    return os.path.expanduser(text) if text and text.startswith("~") else path
