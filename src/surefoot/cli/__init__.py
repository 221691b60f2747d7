"""The command line, which is the only code that prints."""

import os
import sys


def main() -> None:
    words = sys.argv[1:]
    if words[:1] == ["run"] and _is_for_python(words[1:]):
        # Importing the parser would delay the script by several times what protection does.
        from surefoot.protection import launcher

        sys.exit(launcher.run_python(words[1:], warn_only=False))
    from surefoot.cli import app

    app.main()


def _is_for_python(words: list[str]) -> bool:
    """Whether they start with a script or a module, and so hold no option of `surefoot run`."""
    if words[:1] == ["-m"]:
        return len(words) > 1
    return bool(words) and not words[0].startswith("-") and os.path.exists(words[0])
