"""The only code that touches a disk or a bucket."""

from surefoot.storage import local, paths
from surefoot.storage.bucket import BucketStore
from surefoot.storage.protocol import Buffer, Entry, Sink, Store, read_bytes, write_bytes

__all__ = [
    "Buffer",
    "Entry",
    "Sink",
    "Store",
    "is_bucket",
    "open_store",
    "read_bytes",
    "write_bytes",
]


def open_store(path: object, *, writing: bool = False) -> Store:
    """The store for a folder, fixed now against the working directory. Creates nothing.

    Raises `PathError` for a path that cannot be meant as it stands.
    """
    if url := paths.bucket_url(path, writing=writing):
        return BucketStore(url)
    system = local.SYSTEM
    return local.LocalStore(paths.resolve(path, windows=system.windows, writing=writing), system)


def is_bucket(store: Store) -> bool:
    """Whether every call is a request that takes a while and is charged for."""
    return getattr(store, "is_bucket", False)  # Not by class: a store may be wrapped.
