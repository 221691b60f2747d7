"""Where rescued saves are kept. Every protected process asks as it starts, so this stands alone."""

import os
import sys

VARIABLE = "SUREFOOT_RESCUE"


def root() -> str:
    """Not the home folder, which on a cluster is often on the very storage that has failed."""
    if chosen := os.environ.get(VARIABLE):
        return os.path.abspath(chosen)
    if sys.platform == "win32":
        above = os.environ.get("LOCALAPPDATA") or os.path.expanduser("~")
        return os.path.join(above, "surefoot-rescue")
    else:
        # Unlike /tmp, /var/tmp outlasts a restart.
        above = "/var/tmp" if os.access("/var/tmp", os.W_OK) else "/tmp"
        return os.path.join(above, f"surefoot-rescue-{os.geteuid()}")


def is_in_use() -> bool:
    try:
        return bool(os.listdir(root()))
    except OSError:
        return False
