"""The hooks, one module per library. None imports its library."""

from surefoot.protection import hooks
from surefoot.protection.libraries import (
    flags,
    gfile,
    hub,
    keras,
    shutil,
    tf_latest,
    tf_savers,
    torch,
)

__all__ = ["flags", "gfile", "hub", "keras", "shutil", "tf_latest", "tf_savers", "torch"]


def install() -> None:
    hooks.start()
