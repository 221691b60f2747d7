"""The only code that touches a disk or a bucket."""

from surefoot.errors import PathError
from surefoot.runtime.wording import cause, quoted, remedy
from surefoot.storage import local, paths
from surefoot.storage.mounts import MountGuard
from surefoot.storage.protocol import Buffer, FileInfo, Sink, Store, find, read_bytes, write_bytes

__all__ = [
    "Buffer",
    "FileInfo",
    "Sink",
    "Store",
    "find",
    "open_store",
    "read_bytes",
    "write_bytes",
]


def open_store(path: object, *, writing: bool = False) -> Store:
    """The store for a folder, fixed now against the working directory. Creates nothing.

    Raises `PathError` for a path that cannot be meant as it stands.
    """
    if url := paths.bucket_url(path, writing=writing):
        from surefoot.storage.bucket import BucketStore  # Most processes never need it.

        return BucketStore(url)
    system = local.SYSTEM
    root = paths.resolve(path, windows=system.windows, writing=writing)
    guard = MountGuard(system, root, writing=writing)
    try:
        guard.require()
    except OSError as error:
        if writing:  # A reader hears of it when it looks, and `watch` waits for the mount.
            advice = remedy(error, "Check the disk or connection.")
            reason = f"Cannot save to {quoted(root)}: {cause(error)}."
            raise PathError(reason, path=root, remedy=advice) from error
    return local.LocalStore(root, system, guard)
