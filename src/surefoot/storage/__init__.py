"""The only code that touches a disk or a bucket."""

from surefoot.storage import local, paths
from surefoot.storage.protocol import Buffer, Entry, Sink, Store, read_bytes, write_bytes

__all__ = ["Buffer", "Entry", "Sink", "Store", "open_store", "read_bytes", "write_bytes"]


def open_store(path: object, *, writing: bool = False) -> Store:
    """The store for a folder, fixed now against the working directory. Creates nothing.

    Raises `PathError` for a path that cannot be meant as it stands.
    """
    system = local.SYSTEM
    return local.LocalStore(paths.resolve(path, windows=system.windows, writing=writing), system)
