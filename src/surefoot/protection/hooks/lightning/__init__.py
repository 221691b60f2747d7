"""Lightning and Fabric, under both of their package names."""

from surefoot.protection.hooks.lightning import checkpoints, notice, resume

__all__ = ["checkpoints", "notice", "resume"]
