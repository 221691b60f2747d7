"""An `open` of a checkpoint that has met an outage."""

import io
import os
from collections.abc import Callable
from typing import Any

from surefoot import _exit
from surefoot.errors import SaveError
from surefoot.protection import failures, outage, rescue
from surefoot.protection.session import session
from surefoot.storage import outages


def open_again(name: str, mode: str, again: Callable[[], Any]) -> Any:
    """Waits for the storage. If a file that is to be rewritten stays out, it is rescued."""
    try:
        return outage.outlast(name, again)
    except OSError as error:
        if "w" not in mode or not outages.is_outage(error):
            raise
        return _Doomed(os.path.abspath(name), error)


class _Doomed(io.BytesIO):
    """Takes what the script writes, and raises the error once that is safe."""

    def __init__(self, path: str, error: OSError) -> None:
        super().__init__()
        self.name, self._error = path, error

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        io.BytesIO.close(self) if error else self.close()

    def close(self) -> None:
        if self.closed:
            return

        def write(path: str) -> None:
            with self.getbuffer() as data, session.disk.create(path) as sink:
                sink.write(data)

        where = rescue.put_aside(self.name, write, None)
        super().close()
        failure = failures.refusal(self.name, self._error)
        raise (rescue.telling(failure, where) if where else failure) from self._error

    def __del__(self) -> None:
        try:
            self.close()
        except SaveError as error:  # The script has dropped the file, and cannot hear of it.
            session.report.error(str(error))
            _exit.owe(object())
