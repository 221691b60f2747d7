from support.fixtures import disk, drive, mount, no_pauses, small_disk  # noqa: F401
