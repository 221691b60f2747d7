"""`torch.distributed.checkpoint`. `async_save` calls `save` from its thread or its process."""

import os
from types import ModuleType
from typing import Any

from surefoot.errors import SurefootError
from surefoot.protection import calls, failures, patch, sets
from surefoot.storage import outages

_PACKAGE = "torch.distributed.checkpoint"
_METADATA = ".metadata"
_FILES = ("*.distcp", "*.metadata", "*.metadata.tmp")
_RANKS = ("process_group", "no_dist")


@patch.on_import(f"{_PACKAGE}.state_dict_saver", protects=f"{_PACKAGE}.save")
def _saver(module: ModuleType) -> None:
    patch.intercept(module, "_save_state_dict", _save, "storage_writer", *_RANKS)


@patch.on_import(f"{_PACKAGE}.state_dict_loader", protects=f"{_PACKAGE}.load")
def _loader(module: ModuleType) -> None:
    patch.intercept(module, "_load_state_dict", _load, "storage_reader", *_RANKS)


@patch.on_import(f"{_PACKAGE}.filesystem", protects=f"{_PACKAGE} during an outage")
def _filesystem(module: ModuleType) -> None:
    validate = module.FileSystem.validate_checkpoint_id

    def is_local(_: type, checkpoint_id: Any) -> Any:
        try:
            return validate(checkpoint_id)
        except OSError as error:
            if not outages.is_outage(error):
                raise
            return True  # The save or load that follows waits for it.

    module.FileSystem.validate_checkpoint_id = classmethod(is_local)


def _folder(storage: Any, method: str) -> Any:
    """None for a subclass or a file system that keeps the files in a way of its own."""
    makers = getattr(storage, method, None), type(getattr(storage, "fs", None))
    is_stock = all(getattr(each, "__module__", "") == f"{_PACKAGE}.filesystem" for each in makers)
    return storage.path if is_stock else None


def _workers(call: patch.Call) -> sets.Workers:
    return sets.ALONE if call["no_dist"] else sets.torch_workers(group=call["process_group"])


def _own_error() -> Any:
    from torch.distributed.checkpoint.api import CheckpointException

    return CheckpointException


def _as_its_own(error: SurefootError, step: str) -> BaseException:
    return failures.also(error, _own_error()(step, {0: (error, None)}))


def _save(call: patch.Call) -> Any:
    writer = call["storage_writer"]
    if not (folder := _folder(writer, "write_data")):
        return call()
    if not getattr(writer, "overwrite", True) and writer.fs.exists(folder / _METADATA):
        return call()  # It refuses, which it would not do once the earlier files were moved.
    workers = _workers(call)

    def write(to: Any) -> Any:
        writer.path = type(folder)(to)
        try:
            return call()
        except _own_error() as error:
            where = os.path.abspath(to)
            faults = (
                failures.fault_behind(e, where, writing=True) for e, _ in error.failures.values()
            )
            cause = next(filter(None, faults), None)
            if opened := sets.open_at(to):  # Every rank gets this error, once all have stopped.
                workers.each(lambda: opened.abandon(all_have_stopped=True))
            if cause:
                raise failures.also(failures.refusal(str(to), cause), error) from error
            raise
        finally:
            writer.path = folder

    own = [f"__{workers.rank}_*.distcp"]
    try:
        return calls.save_set(
            folder, _PACKAGE, write, files=_FILES, needs=[_METADATA], own=own, workers=workers
        )
    except _own_error():
        raise
    except SurefootError as error:
        raise _as_its_own(error, "write") from error.__cause__


def _load(call: patch.Call) -> Any:
    reader = call["storage_reader"]
    if not (folder := _folder(reader, "read_data")):
        return call()
    try:
        reader.path = type(folder)(sets.require(folder, workers=_workers(call)))
    except SurefootError as error:
        raise _as_its_own(error, "read") from error.__cause__
    try:
        return call()
    finally:
        reader.path = folder
