from support.fixtures import disk, mount, no_pauses  # noqa: F401
