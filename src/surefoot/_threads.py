"""Threads that still work while the interpreter shuts down, when thread pools refuse work."""

import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


def start(work: Callable[[], object], name: str) -> threading.Thread | None:
    """Runs `work` on a thread that the interpreter waits for. None if no thread is to be had."""
    thread = threading.Thread(target=work, name=f"surefoot-{name}", daemon=False)
    try:
        thread.start()
    except RuntimeError:
        return None
    return thread


def for_each(work: Callable[[T], object], items: Iterable[T], threads: int = 2) -> None:
    """Calls `work` on every item, from the calling thread and up to `threads - 1` more.

    The first error stops the handing out of items, and is raised once every thread has ended.
    """
    waiting = list(items)[::-1]
    errors: list[BaseException] = []

    def drain() -> None:
        try:
            while not errors:
                try:
                    item = waiting.pop()
                except IndexError:
                    return
                work(item)
        except BaseException as error:
            errors.append(error)

    helpers = [start(drain, "worker") for _ in range(min(threads, len(waiting)) - 1)]
    drain()
    for helper in filter(None, helpers):
        helper.join()
    if errors:
        raise errors[0]
