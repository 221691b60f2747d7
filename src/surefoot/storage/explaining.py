"""Gives a store's errors their path, cause, holder and remedy."""

from surefoot._text import cause, quoted, remedy
from surefoot.errors import PathError
from surefoot.storage.protocol import Store
from surefoot.storage.retry import may_be_held


def held_by(store: Store, name: str, error: BaseException) -> str:
    """Words to add to an error's cause, naming the process that has the file where known."""
    holders = store.holders(name) if isinstance(error, OSError) and may_be_held(error) else ()
    return f"; it is open in {', '.join(map(quoted, holders))}" if holders else ""


def unreadable(store: Store, name: str, error: OSError) -> PathError:
    advice = remedy(error, "Check its permissions and its disk or connection, then try again.")
    path = store.locate(name)
    reason = f"Cannot read {quoted(path)}: {cause(error)}{held_by(store, name, error)}."
    return PathError(reason, path=path, remedy=advice)
