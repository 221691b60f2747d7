"""The errors that a reader of any format raises, each with its path and its remedy."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeVar

from surefoot.codec.dtypes import TensorInfo
from surefoot.codec.wire import MalformedError, NewerFormatError, RefusedError
from surefoot.errors import DamagedError, NotFoundError, SurefootError
from surefoot.runtime.wording import quoted
from surefoot.storage import Store
from surefoot.storage.explanations import unreadable

T = TypeVar("T")


def damage(store: Store, name: str, reason: object) -> DamagedError:
    path, remedy = store.locate(name), "Use an earlier checkpoint, or restore this one from a copy."
    return DamagedError(f"{quoted(path)} is damaged: {reason}.", path=path, remedy=remedy)


@contextlib.contextmanager
def explained(store: Store, name: str) -> Iterator[None]:
    """Gives the errors of reading `name` their path and remedy. Unreadable is not damaged."""
    try:
        yield
    except MalformedError as error:
        raise damage(store, name, error) from None
    except NewerFormatError as error:
        path = store.locate(name)
        reason = f"Cannot read {quoted(path)}: {error}, which this release does not know."
        raise SurefootError(reason, path=path, remedy="Upgrade Surefoot.") from None
    except RefusedError as error:
        path = store.locate(name)
        remedy = error.remedy or "If you trust it, open it with the library that wrote it."
        reason = f"Cannot read {quoted(path)}: {error.reason}."
        raise SurefootError(reason, path=path, remedy=remedy) from None
    except SurefootError:
        raise
    except FileNotFoundError:
        path = store.locate(name)
        reason = f"{quoted(path)} is not there; it may just have been pruned."
        raise NotFoundError(reason, path=path, remedy="List the folder again.") from None
    except OSError as error:
        raise unreadable(store, name, error) from error


def twice(attempt: Callable[[], T]) -> T:
    """A fault may lie in one read and not on the disk, so damage has to show twice."""
    with contextlib.suppress(DamagedError):
        return attempt()
    return attempt()


def known_names(path: str, names: Iterable[str], tensors: Mapping[str, TensorInfo]) -> list[str]:
    wanted = list(dict.fromkeys(names))
    for name in wanted:
        if name not in tensors:
            reason = f"{quoted(path)} has no tensor {quoted(name)}."
            raise NotFoundError(reason, path=path, remedy="Its `tensors` lists those it has.")
    return wanted
