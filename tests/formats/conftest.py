from support.fixtures import disk, drive, mount, no_pauses  # noqa: F401
