"""Every deletion of protection's goes through `disposal`, where it can be held to the rules."""

import ast
from pathlib import Path

import surefoot.protection

PRIMITIVES = {"delete", "delete_leftover", "remove_scratch", "remove_if_empty", "unlink", "rmdir"}
# These two remove only an empty folder, and the rest of a file that was deleted while it was held.
ALLOWED = {"rescue.py: rescue.remove_if_empty", "session.py: self.disk.delete_leftover"}


def test_nothing_else_in_protection_deletes():
    top, found = Path(surefoot.protection.__file__).parent, set()
    for path in top.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Attribute) and path.parent.name != "disposal":
                call = ast.unparse(node)
                is_deletion = node.attr in PRIMITIVES or call.endswith(("os.remove", "M.remove"))
                if is_deletion and not call.startswith("disposal."):
                    found.add(f"{path.relative_to(top).as_posix()}: {call}")
    assert found == ALLOWED
