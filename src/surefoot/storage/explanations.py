"""Gives a store's errors their path, cause, holders and remedy."""

import contextlib
from collections.abc import Iterator
from typing import TypeVar

from surefoot.errors import PathError, SurefootError
from surefoot.runtime.wording import cause, quoted, remedy
from surefoot.storage.protocol import Store
from surefoot.storage.retry import may_be_held

E = TypeVar("E", bound=SurefootError)


def explain(
    kind: type[E], action: str, store: Store, name: str, error: BaseException, advice: str
) -> E:
    """An error such as "Cannot read 'x': ...". `advice` stands unless the store knows better."""
    path = store.locate(name)
    holders = store.holders(name) if isinstance(error, OSError) and may_be_held(error) else ()
    held = f"; it is open in {', '.join(map(quoted, holders))}" if holders else ""
    reason = f"{action} {quoted(path)}: {cause(error)}{held}."
    return kind(reason, path=path, remedy=remedy(error, advice), holders=holders)


@contextlib.contextmanager
def explaining(
    kind: type[SurefootError], action: str, store: Store, name: str, advice: str
) -> Iterator[None]:
    """Raises what `explain` gives for any `OSError` in the block that is not explained yet."""
    try:
        yield
    except SurefootError:
        raise
    except OSError as error:
        raise explain(kind, action, store, name, error, advice) from error


def unreadable(store: Store, name: str, error: OSError) -> PathError:
    advice = "Check its permissions and its disk or connection, then try again."
    return explain(PathError, "Cannot read", store, name, error, advice)
