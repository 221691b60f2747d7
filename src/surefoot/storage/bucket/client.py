"""One bucket's connection. The only module that builds obstore's objects."""

import contextlib
import errno
import os
import re
import weakref
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from surefoot.errors import PathError
from surefoot.runtime import clock, waits
from surefoot.runtime.wording import quoted
from surefoot.storage import progress
from surefoot.storage.bucket import errors
from surefoot.storage.bucket.settings import for_scheme
from surefoot.storage.paths import Url
from surefoot.storage.protocol import failure

# obstore's own retries last minutes, longer than a preempted job is given. These last seconds.
RETRIES = 7

_SETTING = re.compile(r"AWS|GOOGLE|CLOUDSDK|AZURE|.*_PROXY$")

_user = 0  # the process that made the first request


class Client:
    """Get one from `for_bucket`."""

    def __init__(self, url: Url) -> None:
        self._url = url
        self._doubted: dict[str, float] = {}
        self._rewritten: dict[str, float] = {}
        try:
            import obstore.store
        except ImportError:
            raise PathError(
                f"Cannot use {quoted(url)}: buckets need the package obstore.",
                path=str(url),
                remedy="Install Surefoot with its extra 'cloud', or run `pip install obstore`.",
            ) from None
        kind = {"s3": "S3Store", "gs": "GCSStore", "az": "AzureStore"}[url.scheme]
        self._kind = getattr(obstore.store, kind)
        self.open_writer = obstore.open_writer
        self.escapes_names = obstore.__version__.startswith("0.8.")  # the last for Python 3.9
        self._for_uploads = None
        try:
            self._settings = for_scheme(url.scheme)
            self.store = self._build(waits.BUCKET_REQUEST)
        except Exception as error:
            raise PathError(
                f"Cannot use {quoted(url)}: {errors.summary(error)}.",
                path=str(url),
                remedy=errors.credentials_remedy(url.scheme),
            ) from None

    def __reduce__(self) -> tuple[Any, ...]:
        return for_bucket, (self._url,)  # Credentials stay out of a pickled `Checkpoint`.

    def _build(self, timeout: float) -> Any:
        pause = timedelta(seconds=waits.BUCKET_FIRST_PAUSE)
        return self._kind(
            self._url.bucket,
            # Every cloud's own endpoint is https, so plain http is only ever the user's choice.
            client_options={"allow_http": True, "timeout": timedelta(seconds=timeout)},
            retry_config={
                "max_retries": RETRIES,
                "backoff": {"init_backoff": pause, "max_backoff": 25 * pause, "base": 3},
                "retry_timeout": timedelta(seconds=waits.BUCKET_RETRYING),
            },
            **self._settings,
        )

    @property
    def store_for_uploads(self) -> Any:
        """Patient enough for several large parts on a slow link."""
        self._for_uploads = self._for_uploads or self._build(waits.BUCKET_UPLOAD)
        return self._for_uploads

    @contextlib.contextmanager
    def request(self, *, of_file: bool = False) -> Iterator[None]:
        """Goes around every call into obstore. `of_file`: the file may well be absent."""
        global _user
        progress.note()
        _user = _user or os.getpid()
        if _user != os.getpid():
            # Its threads are gone, so the call would hang. A new client would hang the parent too.
            raise failure(
                errno.ENOTSUP,
                "This process was forked from one that had used a bucket",
                "Start it with multiprocessing's 'spawn' (for a DataLoader, pass "
                "multiprocessing_context='spawn'), or use a thread.",
            )
        try:
            yield
        except Exception as error:
            kind = type(error)
            if kind not in (OSError, FileNotFoundError) and "obstore" not in kind.__module__:
                raise  # A signal handler's, for one.
            scheme, bucket, _ = self._url
            raise errors.translate(error, scheme, bucket, of_file=of_file) from None

    def doubt(self, key: str) -> None:
        self._doubted[key] = clock.monotonic() + waits.BUCKET_DOUBT

    def is_in_doubt(self, key: str) -> bool:
        return clock.monotonic() < self._doubted.get(key, float("-inf"))

    @contextlib.contextmanager
    def paced(self, key: str) -> Iterator[None]:
        """Waits until the name may be written again."""
        if self._url.scheme == "gs" and key in self._rewritten:
            clock.sleep(max(0, self._rewritten[key] + waits.BUCKET_REWRITE - clock.monotonic()))
        try:
            yield
        finally:
            self._rewritten[key] = clock.monotonic()


_clients: "weakref.WeakValueDictionary[object, Client]" = weakref.WeakValueDictionary()


def for_bucket(url: Url) -> Client:
    """Shared while in use, so that a list of a thousand URLs needs one set of connections."""
    settings = sorted(each for each in os.environ.items() if _SETTING.match(each[0].upper()))
    key = (url.scheme, url.bucket, *settings)
    return _clients.get(key) or _clients.setdefault(key, Client(url))
