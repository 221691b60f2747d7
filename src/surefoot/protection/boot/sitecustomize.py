"""Python imports this at start-up, because `surefoot run` puts its folder on PYTHONPATH.

A script may start any other Python, however old, so the syntax here is plain.
"""

import os
import sys


def _start():  # type: ignore[no-untyped-def]
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [path for path in sys.path if os.path.abspath(path) != here]
    if os.environ.get("SUREFOOT_PROTECT") and sys.version_info[:2] >= (3, 9):
        from importlib.machinery import PathFinder

        # Another environment's Python is protected only if it has what Surefoot needs.
        if PathFinder.find_spec("fastcrc") and PathFinder.find_spec("psutil"):
            sys.path.append(os.path.normpath(os.path.join(here, "..", "..", "..")))
            try:
                import surefoot
            finally:
                sys.path.pop()
            surefoot.protect()

    # The environment may have a sitecustomize of its own, which this one hides.
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


_start()  # type: ignore[no-untyped-call]
