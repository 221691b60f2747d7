"""Builds a run's saver: alone or among workers, with a mirror or without."""

from surefoot.run.mirror.factory import open_saver, peek

__all__ = ["open_saver", "peek"]
