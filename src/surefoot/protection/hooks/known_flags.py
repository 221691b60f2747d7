"""The flags that any of the script's parsers knows. Each parser ignores the others' flags.

This is apart from the `Session`, so that parsing flags does not have to load that.
"""

understood: set[str] = set()
