"""When no file is held or damaged, a protected script has the outcome that a plain one has."""

import contextlib
import errno
import importlib
import importlib.util
import io
import os
import pickle
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
import tensorflow as tf
from support import failpoints, mounts
from support.protected import files_in, names_in

import surefoot

pytestmark = pytest.mark.usefixtures("no_pauses")
portable = pytest.mark.portable
as_root = pytest.mark.skipif(os.name == "nt" or os.geteuid(), reason="acts as other users")
NOBODY = 65534


@pytest.fixture
def both_ways(monkeypatch):
    """Gives what a function returns or raises in an empty folder, plainly and then protected."""
    top = tempfile.mkdtemp()
    os.chmod(top, 0o755)  # Other users may not enter pytest's own folders.

    def outcome(work, name):
        os.mkdir(folder := os.path.join(top, name))
        os.chdir(folder)
        try:
            return work()
        except Exception as error:
            return error

    def run(work):
        with monkeypatch.context() as patch:
            # Every hook steps aside for a path that is not local.
            failpoints.replace("find the local path", lambda path: None, patch)
            plain = outcome(work, "plain")
        return plain, outcome(work, "protected")

    home = os.getcwd()
    yield run
    os.chdir(home)
    shutil.rmtree(top, ignore_errors=True)


@pytest.fixture(params=[name for name in ("keras", "tf_keras") if importlib.util.find_spec(name)])
def model(request):
    return build(importlib.import_module(request.param))


def build(keras):
    return keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])


def keras_save(model, name, **options):
    (model.save_weights if ".weights." in name else model.save)(name, **options)
    return [str(path) for path in files_in(Path())]


def library(name):
    return pytest.importorskip(name)


def copy(path):
    tf.io.gfile.copy(__file__, path, overwrite=True)


SAVERS = {
    "torch.save": lambda path: library("torch").save(7, path),
    "model.save": lambda path: build(library("keras")).save(path),
    "Checkpoint.write": lambda path: tf.train.Checkpoint(step=tf.Variable(7)).write(path),
    "saved_model.save": lambda path: tf.saved_model.save(tf.Module(), path),
    "gfile.copy": copy,
}
FILE_SAVERS = ["torch.save", "model.save", "gfile.copy"]


@pytest.fixture
def save(request):
    if request.param == "torch.save":
        library("torch")
    return SAVERS[request.param]


def each(savers):
    return pytest.mark.parametrize("save", savers, indirect=True)


@contextlib.contextmanager
def as_nobody():
    os.seteuid(NOBODY)
    try:
        yield
    finally:
        os.seteuid(0)


def assert_fails_alike(plain, ours, code=None):
    assert isinstance(plain, Exception), plain
    for error in (ours, pickle.loads(pickle.dumps(ours))):
        assert isinstance(error, type(plain)) and isinstance(error, surefoot.SaveError), repr(ours)
        assert str(error) == str(ours) and f"Cannot save '{error.filename}'" in str(error)
        assert error.errno == (code or ours.errno) and error.errno


@portable
@each(list(SAVERS)[:4])
def test_a_save_beneath_a_file_fails_with_the_librarys_own_class(both_ways, save):
    def work():
        Path("notes").write_text("not a folder")
        save("notes/m.keras")

    assert_fails_alike(*both_ways(work))


@as_root
@each(list(SAVERS)[:4])
def test_a_forbidden_save_fails_with_the_librarys_own_class(both_ways, save):
    def work():
        save("as root.keras")  # Another user may be unable to import what the saver needs.
        with as_nobody():
            save("m.keras")

    assert_fails_alike(*both_ways(work), errno.EACCES)


@pytest.mark.parametrize("saver", ["torch.save", "Checkpoint.write"])
def test_a_full_disk_fails_with_the_librarys_own_class(both_ways, saver):
    def work():
        with mounts.mounted(Path("disk").absolute(), options="size=4k") as disk:
            (disk / "log").write_text("takes the only block")
            try:
                SAVERS[saver]("disk/m.pt")
            except Exception as error:
                error.__cause__ = error.__context__ = None  # They may keep a file open.
                return error.with_traceback(None)

    assert_fails_alike(*both_ways(work), errno.ENOSPC)


def test_a_checkpoint_with_room_for_one_and_a_half_copies(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with mounts.mounted(tmp_path / "disk") as disk:
        for value in (1.0, 2.0):
            tf.saved_model.save(
                tf.train.Checkpoint(w=tf.Variable(tf.fill([1_300_000], value))), str(disk)
            )
        assert surefoot.load(disk)["w/.ATTRIBUTES/VARIABLE_VALUE"].min() == 2
        for value in (3.0, 4.0):
            checkpoint = tf.train.Checkpoint(w=tf.Variable(tf.fill([1_300_000], value)))
            checkpoint.write(str(disk / "variables" / "variables"))
        assert surefoot.load(disk)["w/.ATTRIBUTES/VARIABLE_VALUE"].min() == 4
        assert not [name for name in names_in(tmp_path) if ".surefoot" in name]


@portable
@pytest.mark.parametrize("name", ["m.keras", "m.h5", "m.weights.h5"])
def test_keras_refuses_a_folder_that_has_the_name_of_the_file(both_ways, model, name):
    assert_fails_alike(*both_ways(lambda: os.mkdir(name) or keras_save(model, name)))


@pytest.mark.current
def test_an_unzipped_save_to_a_folder_named_like_an_archive_is_refused(both_ways):
    model = build(library("keras"))
    assert_fails_alike(
        *both_ways(lambda: os.mkdir("m.keras") or model.save("m.keras", zipped=False))
    )


@pytest.mark.parametrize("name", ["m.keras/", "m.h5/"])
def test_a_final_slash_still_makes_keras_2_write_a_saved_model(both_ways, name):
    model = build(library("tf_keras"))
    plain, ours = both_ways(lambda: keras_save(model, name))
    assert ours == plain and f"{name}saved_model.pb" in plain


@portable
@pytest.mark.parametrize("overwrite", [False, 0, None])
@pytest.mark.parametrize("name", ["m.keras", "m.h5", "m.weights.h5"])
def test_any_false_overwrite_asks_first(model, name, overwrite, tmp_path, monkeypatch):
    (tmp_path / name).write_bytes(b"earlier work")
    monkeypatch.setattr(sys, "stdin", io.StringIO("n"))
    monkeypatch.chdir(tmp_path)
    assert keras_save(model, name, overwrite=overwrite) == [name]
    assert (tmp_path / name).read_bytes() == b"earlier work"


@portable
@pytest.mark.parametrize("prefix", [".", "sub/."])
def test_a_prefix_that_ends_in_a_dot_writes_inside_the_folder(both_ways, prefix):
    def work():
        os.mkdir("sub")
        SAVERS["Checkpoint.write"](prefix)
        return names_in(Path())

    plain, ours = both_ways(work)
    assert ours == plain and f"{prefix}.index" in plain


@portable
@each(["torch.save", "model.save"])
@pytest.mark.parametrize("name", [r"pretrained\best 10:52.h5", "runs\tbest.h5", "aux.h5"])
def test_a_finished_model_is_not_thrown_away_over_its_name(save, name, tmp_path, monkeypatch, said):
    monkeypatch.chdir(tmp_path)
    save(name)
    if save is SAVERS["torch.save"]:
        assert library("torch").load(name) == 7
    else:
        assert library("keras").models.load_model(name, compile=False).weights
    [file] = files_in(tmp_path)
    if os.name == "nt":
        assert file.name in ("best 10%3A52.h5", "runs%09best.h5", "%61ux.h5")
        assert f"{file.name}', since" in said()
    else:
        assert file.name == name


@as_root
@each(FILE_SAVERS)
@pytest.mark.parametrize("user", [contextlib.nullcontext, as_nobody])
@pytest.mark.parametrize("folder_mode", [0o1777, 0o555])
def test_a_replaced_file_keeps_its_owner_and_mode(both_ways, save, user, folder_mode):
    def work():
        save("m.keras")
        Path("m.keras").write_text("old")
        os.chown("m.keras", 1234, 4321)
        os.chmod("m.keras", 0o646)
        os.chown(".", 1234, 4321)
        os.chmod(".", folder_mode)
        os.utime("m.keras", (1, 1))
        with user():
            save("m.keras")
        new = os.stat("m.keras")
        return new.st_uid, new.st_gid, new.st_mode & 0o777, new.st_size > 3 and new.st_mtime > 1

    assert both_ways(work) == ((1234, 4321, 0o646, True),) * 2


@pytest.mark.skipif(sys.platform != "linux", reason="Python has extended attributes only there")
def test_a_replaced_file_keeps_its_extended_attributes(tmp_path):
    copy(path := str(tmp_path / "m"))
    os.setxattr(path, "user.origin", b"first run")
    copy(path)
    assert os.getxattr(path, "user.origin") == b"first run"


@pytest.mark.parametrize("target", ["a folder", "nothing"])
def test_gfile_renames_a_file_over_a_link(both_ways, target):
    def work():
        os.mkdir("a folder")
        os.symlink(target, "link")
        Path("new").write_text("new")
        tf.io.gfile.rename("new", "link", overwrite=target == "a folder")
        return Path("link").read_text()

    assert both_ways(work) == ("new", "new")


def test_gfile_renames_a_named_pipe_without_opening_it(both_ways, monkeypatch):
    def work():
        os.mkfifo("pipe")
        tf.io.gfile.rename("pipe", "moved")
        return os.listdir()

    failpoints.replace("store: flush", lambda *_: pytest.fail("it would hang"), monkeypatch)
    assert both_ways(work) == (["moved"], ["moved"])


@pytest.mark.parametrize(
    ("look", "nothing"),
    [(tf.io.gfile.exists, False), (tf.io.gfile.glob, []), (tf.train.latest_checkpoint, None)],
)
def test_nothing_is_found_in_a_working_folder_that_was_deleted(both_ways, look, nothing):
    assert both_ways(lambda: os.rmdir(os.getcwd()) or look("run")) == (nothing, nothing)


@portable
@pytest.mark.parametrize(
    ("save", "counted"),
    [
        ("torch.save", "torch.save"),
        ("model.save", "Keras"),
        ("Checkpoint.write", "TensorFlow"),
        ("saved_model.save", "TensorFlow"),
    ],
    indirect=["save"],
)
def test_a_save_is_counted_once(save, counted, tmp_path, monkeypatch):
    failpoints.replace("count a save", (savers := []).append, monkeypatch)
    save(str(tmp_path / "m.keras"))
    assert savers == [counted]
