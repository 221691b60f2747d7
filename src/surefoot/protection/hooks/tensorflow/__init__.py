"""TensorFlow: its file system, its savers and loaders, and how it finds the latest checkpoint."""

from surefoot.protection.hooks.tensorflow import gfile, latest, savers

__all__ = ["gfile", "latest", "savers"]
