"""TensorFlow's savers and loaders: `Saver`, `Checkpoint`, SavedModel and Estimator.

Its save operations rename files in C++, out of reach. All that can be changed is their prefix.

Once TensorFlow has failed in a folder, as when a scanner opens every new file, saves there go
through memory, which costs one copy of the checkpoint. TensorFlow 2.10 for Windows cannot do that,
and goes through the temporary folder.
"""

import atexit
import contextlib
import copy
import functools
import os
import re
import sys
import tempfile
from collections.abc import Callable
from types import ModuleType
from typing import Any

from surefoot.errors import SaveError
from surefoot.protection import calls, destinations, disposal, failures, patch, path_saver
from surefoot.protection.hooks import flags
from surefoot.protection.hooks.tensorflow.gfile import errors, own_error
from surefoot.protection.session import session
from surefoot.protection.stage import recovery, transaction
from surefoot.runtime.wording import quoted
from surefoot.storage import retry
from surefoot.storage.file_kinds import alias, size_of
from surefoot.storage.staging import Stage

_PYTHON = "tensorflow.python."
_CHUNK = 16 << 20
_MEMBER = re.compile(r"\.(index|meta|data-\d{5}-of-\d{5})$")


def _tf(module: str) -> Any:
    return sys.modules[_PYTHON + module]


def _write_bundle(prefix: str, write: Callable[[str], str], *, makes_folders: bool = False) -> str:
    """`write` saves to the prefix that it is given, and returns what TensorFlow did."""
    path = destinations.absolute_prefix(prefix)

    def save(fill: Callable[[Stage], str]) -> str:
        with failures.as_save_error(path):
            size = size_of(path + ".data-00000-of-00001")
        return transaction.save(
            path,
            fill,
            lambda: write(prefix).removeprefix(prefix),
            saver="TensorFlow",
            size=size,
            makes_folders=makes_folders,
        )

    def attempt() -> str:
        with failures.as_save_error(path):
            recovery.recover(os.path.dirname(path), saving=True)
        return prefix + _past_scanners(os.path.dirname(path), save, write)

    with failures.failing_as(own_error):
        return attempt() if path.endswith(os.sep) else calls.save(path, attempt, write)


def _past_scanners(
    folder: str, save: Callable[[Callable[[Stage], str]], str], write: Callable[[str], str]
) -> str:
    """Returns what TensorFlow added to the prefix."""

    def directly(stage: Stage) -> str:
        staged = os.path.join(stage.files, stage.subject)
        return write(staged).removeprefix(staged)

    def by_a_detour(stage: Stage) -> str:
        detour = _write_through_memory if _can_read_memory() else _write_through_temporary
        suffix = detour(stage, write)
        if not stage.written():
            raise errors().NotFoundError(None, None, "The save did not arrive on this host.")
        return suffix

    failure = None
    if folder not in session.unrenamable_folders:
        kinds = ("FailedPrecondition", "Unknown", "PermissionDenied", "NotFound", "AlreadyExists")
        refusals: Any = tuple(getattr(errors(), f"{kind}Error") for kind in kinds)
        if (
            sys.platform == "win32"
        ):  # TensorFlow cannot decode the system's words, if they are ANSI.
            refusals += (UnicodeDecodeError,)
        try:
            return save(directly)
        except SaveError:
            raise
        except refusals as error:
            failure = error
    try:
        suffix = save(by_a_detour)
    except SaveError:
        raise
    except errors().OpError:
        session.unrenamable_folders.discard(folder)
        if failure is None:
            raise
        raise failure from None  # No scanner was to blame, or another host does the writing.
    session.unrenamable_folders.add(folder)
    if failure and not transaction.is_staged(folder):
        session.report.averted(
            f"TensorFlow could not rename its own new files in {quoted(folder)}, as when a "
            "scanner opens them. Saves there were written elsewhere first."
        )
    return suffix


@functools.cache
def _can_read_memory() -> bool:
    """In TensorFlow 2.10 for Windows, Python and the save operation each have their own ram://."""
    from surefoot.formats import bundle

    file_io, probe = _tf("lib.io.file_io"), "ram://surefoot/probe"
    file_io.write_string_to_file(probe + bundle.INDEX, "not an index")
    try:
        _tf("training.py_checkpoint_reader").NewCheckpointReader(probe)
    except errors().OpError as error:
        return not isinstance(error, errors().NotFoundError)
    finally:
        file_io.delete_file_v2(probe + bundle.INDEX)
    return False


def _write_through_temporary(stage: Stage, write: Callable[[str], str]) -> str:
    """Sync clients and indexers do not watch that folder, though a virus scanner may."""
    disk = session.disk

    def attempt() -> str:
        scratch = Stage(disk.child(tempfile.gettempdir()))
        prefix = scratch.staged("saved")
        try:
            scratch.begin("saved")
            returned = write(prefix)
            with failures.as_save_error(stage.target(stage.subject)):
                for name in scratch.written():
                    suffix = name.removeprefix(scratch.subject)
                    disk.copy(scratch.staged(name), stage.staged(stage.subject + suffix))
            return returned.removeprefix(prefix)
        finally:
            transaction.clean_up(scratch)

    return retry.again(attempt, errors().OpError)


def _write_through_memory(stage: Stage, write: Callable[[str], str]) -> str:
    file_io, folder = _tf("lib.io.file_io"), f"ram://surefoot{os.urandom(8).hex()}"
    prefix = f"{folder}/saved"

    def suffixes() -> list[str]:
        names = map(os.fsdecode, file_io._pywrap_file_io.GetChildren(folder.encode()))
        return [name.rpartition("saved")[2] for name in names if "saved" in name]

    try:
        returned = write(prefix)
        for suffix in suffixes():
            if not suffix.startswith("_temp"):
                reader = file_io.FileIO(prefix + suffix, "rb")
                with reader, session.disk.create(stage.staged(stage.subject + suffix)) as sink:
                    while chunk := reader.read(_CHUNK):
                        sink.write(chunk)
        return returned.removeprefix(prefix)
    finally:
        for suffix in suffixes():
            with contextlib.suppress(errors().OpError):
                file_io.delete_file_v2(prefix + suffix)


def _meant_prefix(path: Any) -> Any:
    """People pass the name of one of a checkpoint's files, where TensorFlow wants its prefix."""
    text = destinations.local_text(destinations.respelt(path))
    if not text or (prefix := _MEMBER.sub("", text)) == text:
        return path

    def has_index(each: str) -> bool:
        index = destinations.absolute_prefix(each) + ".index"
        return bool(recovery.staged_version(index, pin=False) or session.disk.find(index))

    with recovery.as_path_error(text, unless_refused=True):
        if calls.load(text, lambda: has_index(prefix)) and not has_index(text):
            session.report.warn(
                f"{quoted(text)} is one file of a checkpoint. Restoring from its prefix, "
                f"{quoted(prefix)}, which is what TensorFlow expects."
            )
            return prefix
    return path


def _readable_prefix(prefix: Any) -> Any:
    """TensorFlow's C++ takes a prefix for a pattern, so `run[1]` needs a plainer name."""
    prefix = recovery.readable(_meant_prefix(prefix))
    text = destinations.local_text(prefix)
    if not text or "[" not in text:
        return prefix
    from surefoot.formats import bundle

    disk, (folder, name) = session.disk, os.path.split(destinations.absolute(text))
    members = [each for each in disk.names(folder) if bundle.split(each)[0] == name]
    matching = _tf("lib.io._pywrap_file_io").GetMatchingFiles
    if name + bundle.INDEX not in members or matching(os.fsencode(text + bundle.INDEX)):
        return prefix
    plain = tempfile.mkdtemp(prefix="surefoot")
    atexit.register(disposal.delete_own, plain)  # A restore may be deferred until any time.
    for member in members:
        alias(os.path.join(folder, member), os.path.join(plain, "alias" + member[len(name) :]))
    return os.path.join(plain, "alias")


@patch.on_import("tensorflow", protects="TensorFlow")
def _tensorflow(module: ModuleType) -> None:
    patch.require_modules(module)


@patch.on_import(_PYTHON + "checkpoint.checkpoint", protects="tf.train.Checkpoint")
def _checkpoint(module: ModuleType) -> None:
    patch.map_argument(module.TrackableSaver, "restore", "save_path", _readable_prefix)
    patch.intercept(module.TrackableSaver, "save", _save_trackable, "file_prefix", "options")
    patch.map_argument(module.Checkpoint, "save", "file_prefix", destinations.run_folder)
    patch.map_argument(module.Checkpoint, "restore", "save_path", _recovered)


def _recovered(path: Any) -> Any:
    """`restore` looks for a SavedModel at the path before it reads."""
    if text := destinations.local_text(path):
        with recovery.as_path_error(text, unless_refused=True):
            calls.load(text, lambda: recovery.recover_around(destinations.absolute(text)))
    return _meant_prefix(path)


def _save_trackable(call: patch.Call) -> Any:
    context, ops = _tf("eager.context"), _tf("framework.ops")
    given = call["file_prefix"]
    eager = context.executing_eagerly()
    if eager and isinstance(given, ops.EagerTensor):
        given = given.numpy()
    if not eager and ops.inside_function():
        session.report.warn("A checkpoint that is written inside tf.function is not protected.")
        return call()
    has_session = call["session"] or ops.get_default_session() or eager
    if not (destinations.local_text(given) and has_session):
        return call()
    prefix, changes = os.fsdecode(destinations.checked(given)), {}
    if call["checkpoint_number"]:
        prefix, changes = f"{prefix}-{call['checkpoint_number']:d}", {"checkpoint_number": None}
    # TensorFlow 2.10 would start a thread from here, and return with nothing yet to publish.
    options = call["options"]
    was_async = getattr(options, "experimental_enable_async_checkpoint", False)
    if was_async:
        changes["options"] = options = copy.copy(options)
        options.experimental_enable_async_checkpoint = False

    def write(staged: str) -> str:
        call(file_prefix=staged, **changes)
        if eager:
            context.async_wait()
        return staged

    _write_bundle(prefix, write, makes_folders=True)
    if was_async and call["update_ckpt_state"]:
        _tf("checkpoint.checkpoint")._update_checkpoint_state_internal(prefix)
    if was_async and call["write_done_callback"]:  # In TensorFlow 2.11 that thread also prunes.
        call["write_done_callback"](prefix)
    if not eager:
        return os.fsencode(prefix)
    with ops.device("/cpu:0"):
        return ops.convert_to_tensor(prefix)


@patch.on_import(_PYTHON + "training.saver", protects="tf.compat.v1.train.Saver")
def _saver(module: ModuleType) -> None:
    patch.map_argument(module.Saver, "restore", "save_path", _readable_prefix)
    patch.intercept(module.Saver, "save", _save_v1, "sess", "save_path")
    patch.intercept(module.Saver, "_build_eager", _save_v1_eagerly, "checkpoint_path", "build_save")


def _save_v1(call: patch.Call) -> Any:
    if not destinations.local_text(call["save_path"]):
        return call()
    is_export = call["write_state"] is False
    path = (destinations.checked if is_export else destinations.run_folder)(call["save_path"])
    tf_session = call["sess"]
    if isinstance(tf_session, _tf("client.session").SessionInterface):
        tf_session = _staging_session()(tf_session, call["self"])
    return call(sess=tf_session, save_path=path)


@functools.cache
def _staging_session() -> Any:
    class StagingSession(_tf("client.session").SessionInterface):  # type: ignore[misc]
        """Swaps the prefix that the save operation is fed. `Saver` never learns of the stage."""

        def __init__(self, tf_session: Any, saver: Any) -> None:
            self._session, self._saver = tf_session, saver

        @property
        def graph(self) -> Any:
            return self._session.graph

        def run(self, fetches: Any, feed_dict: Any = None, *args: Any, **kwargs: Any) -> Any:
            names = self._saver.saver_def
            if not (isinstance(fetches, str) and fetches == names.save_tensor_name):
                return self._session.run(fetches, feed_dict, *args, **kwargs)

            def write(staged: str) -> str:
                return os.fsdecode(self._session.run(fetches, {names.filename_tensor_name: staged}))

            return _write_bundle(feed_dict[names.filename_tensor_name], write)

    return StagingSession


def _save_v1_eagerly(call: patch.Call) -> None:
    prefix, saver = destinations.local_text(call["checkpoint_path"]), call["self"]
    if not (prefix and call["build_save"]):
        call()
        return

    def write(staged: str) -> str:
        call(checkpoint_path=staged)
        return os.fsdecode(saver.saver_def.save_tensor_name)

    written = _write_bundle(prefix, write)
    saver.saver_def.save_tensor_name = written


@patch.on_import(_PYTHON + "training.py_checkpoint_reader", protects="tf.train.load_checkpoint")
def _reader(module: ModuleType) -> None:
    patch.map_argument(module, "NewCheckpointReader", "filepattern", _readable_prefix)


@patch.on_import(_PYTHON + "training.checkpoint_utils", protects="warm starts")
def _checkpoint_utils(module: ModuleType) -> None:
    patch.intercept(module, "_get_checkpoint_filename", lambda call: _readable_prefix(call()))


@patch.on_import(_PYTHON + "training.basic_session_run_hooks", protects="early checks of a folder")
def _session_hooks(module: ModuleType) -> None:
    saver_hook = module.CheckpointSaverHook
    patch.map_argument(saver_hook, "__init__", "checkpoint_dir", flags.run_folder)


@patch.on_import(_PYTHON + "saved_model.save", protects="tf.saved_model.save")
def _export(module: ModuleType) -> None:
    path_saver.protect_saver(
        module, "save_and_return_nodes", "export_dir", saver="TensorFlow", fails_as=own_error
    )


@patch.on_import(_PYTHON + "saved_model.load", protects="tf.saved_model.load")
def _load(module: ModuleType) -> None:
    path_saver.protect_loader(module, "load_partial", "export_dir")


@patch.on_import(_PYTHON + "saved_model.loader_impl", protects="tf.compat.v1.saved_model.load")
def _load_v1(module: ModuleType) -> None:
    path_saver.protect_loader(module.SavedModelLoader, "__init__", "export_dir")


@patch.on_import(
    "tensorflow_estimator.python.estimator.estimator", protects="Estimator's model_dir"
)
def _estimator(module: ModuleType) -> None:
    def settle_folder(call: patch.Call) -> Any:
        config = call()
        folder = flags.run_folder(config.model_dir)
        return config if folder is config.model_dir else config.replace(model_dir=folder)

    patch.intercept(module, "maybe_overwrite_model_dir_and_session_config", settle_folder)
