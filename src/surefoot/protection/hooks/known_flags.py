"""What the script's parsers have made of its flags. Each parser ignores the others' flags.

This is apart from the `Session`, so that parsing flags does not have to load that.
"""

understood: set[str] = set()
# Each flag that was left over where a destination was not given: its value, that destination's
# flag, and the folder which that stands for by default.
suspects: dict[str, tuple[str, str, object]] = {}
