"""Builds a run's committer: alone or among workers, with a mirror or without."""

from surefoot.run.mirror.factory import open_committer, peek

__all__ = ["open_committer", "peek"]
