"""Optuna: a trial of a search resumes from nothing, since its folder holds other trials."""

from types import ModuleType
from typing import Any

from surefoot.protection import patch
from surefoot.protection.session import session


@patch.on_import("optuna.study.study", protects="trials, which --resume takes for runs")
def _study(module: ModuleType) -> None:
    patch.intercept(module.Study, "ask", _begin)


def _begin(call: patch.Call) -> Any:
    """`optimize` asks for each trial, too. What follows a search differs with its outcome."""
    session.is_searching = True
    return call()
