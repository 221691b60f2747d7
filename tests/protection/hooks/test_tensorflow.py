"""TensorFlow's savers under protection."""

import importlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading

import numpy as np
import pytest
import tensorflow as tf
from support import background, failpoints, mounts
from support.compatibility import zip_exactly
from support.managers import train
from support.protected import files_in, held, names_in, seen_by_others, wait_until_tidy

import surefoot

v1 = tf.compat.v1
pytestmark = pytest.mark.usefixtures("no_pauses")
portable = pytest.mark.portable
DATA = ".data-00000-of-00001"
TWO_HOSTS = {"chief": ["a.invalid:1"], "worker": ["b.invalid:1"], "ps": ["b.invalid:2"]}


def write(prefix, value):
    return tf.train.Checkpoint(w=tf.Variable(float(value))).write(str(prefix))


def read(prefix):
    weights = tf.Variable(-1.0)
    tf.train.Checkpoint(w=weights).read(str(prefix)).expect_partial()
    return float(weights)


def on_disk(prefix):
    """What a program without protection finds."""
    return float(surefoot.load(prefix)["w/.ATTRIBUTES/VARIABLE_VALUE"])


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[0] ^= 1
    path.write_bytes(data)
    os.utime(path, (1, 1))


class Model(tf.Module):
    def __init__(self, factor, offset):
        self.factor, self.offset = tf.Variable(factor), offset

    @tf.function(input_signature=[tf.TensorSpec([], tf.float32)])
    def __call__(self, x):
        return self.factor * x + self.offset


@portable
def test_with_no_holder_the_files_are_stocks(tmp_path, monkeypatch, said):
    from tensorflow.python.checkpoint.checkpoint import TrackableSaver
    from tensorflow.python.lib.io import file_io
    from tensorflow.python.saved_model import save

    def save_everything(folder):
        train(folder / "manager", 3)
        tf.saved_model.save(Model(1.0, 2.0), str(folder / "export"))
        with tf.Graph().as_default(), v1.Session() as session:
            session.run(tf.Variable(1.0).initializer)
            os.makedirs(folder / "v1")
            for sharded in (False, True):
                saver = v1.train.Saver(sharded=sharded, save_relative_paths=True)
                saver.save(session, str(folder / "v1" / f"m{sharded}"), global_step=3)

    failpoints.replace("save through memory", lambda *_: pytest.fail("needless"), monkeypatch)
    save_everything(tmp_path / "ours")
    for owner, name in [
        (TrackableSaver, "save"),
        (v1.train.Saver, "save"),
        (save, "save_and_return_nodes"),
    ]:
        monkeypatch.setattr(owner, name, getattr(owner, name).__wrapped__)
    monkeypatch.setattr(file_io, "_pywrap_file_io", file_io._pywrap_file_io._original)
    save_everything(tmp_path / "stock")

    assert names_in(tmp_path / "ours") == names_in(tmp_path / "stock")
    for ours, stock in zip_exactly(files_in(tmp_path / "ours"), files_in(tmp_path / "stock")):
        if ours.suffix in (".index", DATA) or ours.parts[-2:] == ("v1", "checkpoint"):
            assert ours.read_bytes() == stock.read_bytes(), ours
    assert said() == ""


@portable
def test_a_held_state_file_keeps_its_checkpoint_and_then_catches_up(tmp_path, said):
    train(tmp_path, 1, keep=1)
    with held(tmp_path / "checkpoint"):
        assert train(tmp_path, 3, keep=1) == 4
        assert read(tf.train.latest_checkpoint(str(tmp_path))) == 4
        assert '"ckpt-1"' in (tmp_path / "checkpoint").read_text()
        assert on_disk(tmp_path / "ckpt-1") == 1
    wait_until_tidy(tmp_path)
    assert names_in(tmp_path) == ["checkpoint", "ckpt-4" + DATA, "ckpt-4.index"]
    assert '"ckpt-4"' in (tmp_path / "checkpoint").read_text()
    assert "checkpoint' is open in" in said()


@portable
@pytest.mark.parametrize("suffix", [DATA, ".index", ".meta"])
@pytest.mark.parametrize("sharded", [False, True])
def test_saver_with_one_fixed_path(tmp_path, sharded, suffix):
    path = str(tmp_path / "new" / "parents" / "model.ckpt")
    with tf.Graph().as_default(), v1.Session() as session:
        weights = tf.Variable(1.0, name="w")
        saver = v1.train.Saver(sharded=sharded)
        session.run(weights.initializer)
        saver.save(session, path)
        with held(path + suffix):
            for _ in range(2):
                session.run(weights.assign_add(1))
                assert saver.save(session, path) == path
            session.run(weights.initializer)
            saver.restore(session, path)
            assert session.run(weights) == tf.train.load_variable(path, "w") == 3
            assert surefoot.load(path)["w"] == (3 if suffix == ".meta" else 1)
    background.finish_as_at_exit()
    assert surefoot.load(path)["w"] == 3
    assert len(names_in(tmp_path / "new" / "parents")) == 4


@portable
def test_a_restore_that_is_deferred_past_publishing(tmp_path):
    write(tmp_path / "c", 1)
    late = tf.train.Checkpoint()
    with held(tmp_path / "c.index"):
        write(tmp_path / "c", 2)
        late.read(str(tmp_path / "c"))
    background.retry_now()
    late.w = tf.Variable(0.0)
    assert float(late.w) == on_disk(tmp_path / "c") == 2


@portable
def test_resuming_saves_the_step_that_a_reader_has_open(tmp_path):
    def session(steps):
        with tf.Graph().as_default():
            step = v1.train.get_or_create_global_step().assign_add(1)
            with v1.train.MonitoredTrainingSession(checkpoint_dir=str(tmp_path)) as running:
                return [running.run(step) for _ in range(steps)][-1]

    session(2)
    projector = tf.train.load_checkpoint(str(tmp_path))
    assert projector.get_tensor("global_step") == 2
    assert session(2) == 4
    assert surefoot.load(tmp_path)["global_step"] == 4


@portable
def test_the_other_ways_to_save(tmp_path):
    weights = tf.Variable(5.0)
    eager = v1.train.Saver({"w": weights}).save(None, str(tmp_path / "eager"))
    assert (eager, tf.train.load_variable(eager, "w")) == (str(tmp_path / "eager"), 5)

    checkpoint = tf.train.Checkpoint(w=weights)
    options = tf.train.CheckpointOptions(experimental_enable_async_checkpoint=True)
    saved = checkpoint.save(str(tmp_path / "async" / "c"), options)
    getattr(checkpoint, "sync", lambda: None)()
    assert tf.train.latest_checkpoint(str(tmp_path / "async")) == saved

    with tf.Graph().as_default(), v1.Session() as session:
        variable = tf.Variable(6.0)
        session.run(variable.initializer)
        assert on_disk(tf.train.Checkpoint(w=variable).save(str(tmp_path / "graph"))) == 6
        old = v1.train.Saver({"w": variable}, write_version=v1.train.SaverDef.V1)
        assert old.save(session, str(tmp_path / "old.ckpt")) == str(tmp_path / "old.ckpt")
        assert tf.train.latest_checkpoint(str(tmp_path)) == str(tmp_path / "old.ckpt")

    tf.function(lambda: checkpoint.write(str(tmp_path / "traced")))()
    assert on_disk(tmp_path / "traced") == 5
    assert read(write("ram://untouched/c", 7)) == 7


@portable
def test_saving_through_memory_writes_the_same_files(tmp_path, monkeypatch):
    def spy(real, stage, write):
        return real(
            stage, lambda prefix: folders.append(prefix.rpartition("/")[0]) or write(prefix)
        )

    folders = []
    failpoints.intercept("save through memory", spy, monkeypatch)
    background.folders_that_refused_renames().add(str(tmp_path / "memory"))
    for folder in (tmp_path / "memory", tmp_path / "disk"):
        train(folder, 1)
        with tf.Graph().as_default(), v1.Session() as session:
            session.run(tf.Variable(1.0).initializer)
            v1.train.Saver(sharded=True).save(session, str(folder / "v1"), write_meta_graph=False)
    assert names_in(tmp_path / "memory") == names_in(tmp_path / "disk")
    for name in names_in(tmp_path / "disk")[1:]:
        assert (tmp_path / "memory" / name).read_bytes() == (tmp_path / "disk" / name).read_bytes()
    in_memory = importlib.import_module("tensorflow.python.lib.io._pywrap_file_io").GetChildren
    assert len(folders) == (0 if tf.__version__.startswith("2.10.") else 2)
    assert not [name for folder in folders for name in in_memory(folder) if b"_temp" not in name]


@pytest.mark.windows
def test_a_scanner_that_keeps_every_new_file_open(tmp_path, said):
    stop, opened = threading.Event(), {}

    def scan():
        while not stop.is_set():
            with background.listing_as_others_do():  # A real scanner is not a protected script.
                found = list(os.walk(tmp_path))
            for folder, _, names in found:
                for path in {os.path.join(folder, name) for name in names} - opened.keys():
                    try:
                        opened[path] = open(path, "rb")  # noqa: SIM115
                    except OSError:
                        continue

    weights = tf.Variable(tf.zeros(2_000_000))
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(w=weights), str(tmp_path), 1)
    scanner = threading.Thread(target=scan)
    scanner.start()
    try:
        for saves in range(1, 50):
            weights.assign_add(tf.ones(2_000_000))
            manager.save()
            if saves >= 3 and str(tmp_path) in background.folders_that_refused_renames():
                break
    finally:
        stop.set()
        scanner.join()
        for file in opened.values():
            file.close()
    assert str(tmp_path) in background.folders_that_refused_renames()
    wait_until_tidy(tmp_path)
    assert len(names_in(tmp_path)) == 3
    assert np.all(surefoot.load(tmp_path)["w/.ATTRIBUTES/VARIABLE_VALUE"] == saves)


@portable
def test_an_export_is_replaced_as_one_set(tmp_path):
    export = tmp_path / "export"
    tf.saved_model.save(Model(1.0, 100.0), str(export))
    before = {path: path.read_bytes() for path in files_in(export)}
    with held(export / "variables" / f"variables{DATA}"):
        tf.saved_model.save(Model(2.0, 200.0), str(export))
        assert before == {path: seen_by_others(path) for path in before}
        assert float(tf.saved_model.load(str(export))(1.0)) == 202
    background.retry_now()
    shutil.copytree(export, tmp_path / "copy", ignore=shutil.ignore_patterns(".*"))
    assert float(tf.saved_model.load(str(tmp_path / "copy"))(1.0)) == 202


@portable
def test_a_folder_named_checkpoint(tmp_path, said):
    (tmp_path / "checkpoint").mkdir()
    (tmp_path / "checkpoint" / "notes").write_text("mine")
    assert (train(tmp_path, 3), train(tmp_path, 2)) == (3, 5)
    assert names_in(tmp_path / "checkpoint") == ["notes"]
    assert said().count("Unprotected tools will not find") == 1


@portable
def test_without_a_state_file_the_latest_never_goes_stale(tmp_path, said):
    for step in (9, 10):
        prefix = write(tmp_path / f"ckpt-{step}", step)
        assert tf.train.latest_checkpoint(str(tmp_path)) == prefix
    assert not (tmp_path / "checkpoint").exists()
    assert said().count("checkpoint' is missing") == 1


@portable
@pytest.mark.parametrize("content", [b"", b"\0" * 40, b"model_checkpoint_pa", b"\xff\xfem\0"])
def test_a_reader_gets_past_a_broken_state_file_and_leaves_it_alone(tmp_path, content, said):
    train(tmp_path, 10)
    state = tmp_path / "checkpoint"
    state.write_bytes(content)
    assert train(tmp_path, 0) == 10
    assert state.read_bytes() == content
    assert "the latest checkpoint is 'ckpt-10'" in said()
    train(tmp_path, 1)
    assert state.read_text().startswith('model_checkpoint_path: "ckpt-11"')


def test_a_large_file_in_the_state_files_place_is_kept_whole(tmp_path):
    train(tmp_path, 1)
    (tmp_path / "checkpoint").write_bytes(content := b"\xff" * (17 << 20))
    assert train(tmp_path, 0) == 1
    assert (tmp_path / "checkpoint").read_bytes() == content


def test_a_prefix_that_ends_in_a_slash_is_checked(tmp_path, said):
    prefix = os.path.join(tmp_path, "")
    write(prefix, 1)
    v1.train.update_checkpoint_state(str(tmp_path), prefix)
    assert (read(tf.train.latest_checkpoint(str(tmp_path))), said()) == (1, "")
    (tmp_path / DATA).write_bytes(b"")
    os.utime(tmp_path / ".index", (1, 1))
    tf.train.get_checkpoint_state(str(tmp_path))
    assert "cannot be used" in said()


@pytest.mark.parametrize("sharded", [False, True])
def test_the_latest_falls_back_past_a_damaged_v1_checkpoint(tmp_path, sharded, said):
    with tf.Graph().as_default(), v1.Session() as session:
        session.run(tf.Variable(1.0).initializer)
        saver = v1.train.Saver(sharded=sharded, write_version=v1.train.SaverDef.V1)
        older, newer = (saver.save(session, str(tmp_path / "m.ckpt"), step) for step in (1, 2))
    assert (tf.train.latest_checkpoint(str(tmp_path)), said()) == (newer, "")
    flip_a_byte(tmp_path / os.path.basename(newer).replace("?", "0"))
    assert tf.train.latest_checkpoint(str(tmp_path)) == older


@portable
@pytest.mark.parametrize("suffix", [DATA, ".index"])
@pytest.mark.parametrize("harm", [flip_a_byte, os.remove])
def test_the_latest_falls_back_past_damage(tmp_path, harm, suffix, said):
    train(tmp_path, 3)
    assert train(tmp_path, 0) == 3
    harm(tmp_path / f"ckpt-3{suffix}")
    assert train(tmp_path, 0) == 2
    assert "ckpt-3' cannot be used" in said()
    assert (train(tmp_path, 1), train(tmp_path, 0)) == (3, 3)


@portable
def test_with_nothing_whole_a_run_does_not_start_over(tmp_path):
    train(tmp_path, 1)
    flip_a_byte(tmp_path / f"ckpt-1{DATA}")
    (tmp_path / "checkpoint").unlink()
    with pytest.raises(tf.errors.DataLossError):
        train(tmp_path, 0)


@portable
def test_an_evaluator_always_finds_a_state(tmp_path):
    train(tmp_path, 1)
    trainer = threading.Thread(target=train, args=(tmp_path, 15))
    trainer.start()
    while trainer.is_alive():
        assert tf.train.get_checkpoint_state(str(tmp_path)) is not None
    assert train(tmp_path, 0) == 16


@portable
def test_brackets_in_a_folders_name(tmp_path):
    train(tmp_path / "run1", 1)
    sibling = names_in(tmp_path / "run1")
    assert (train(tmp_path / "run[1]", 3), train(tmp_path / "run[1]", 2)) == (3, 5)
    assert names_in(tmp_path / "run1") == sibling
    assert len(names_in(tmp_path / "run[1]")) == 5


@pytest.mark.windows
def test_a_drive_relative_path(tmp_path, monkeypatch, said):
    monkeypatch.chdir(tmp_path)
    drive = tmp_path.drive.lower()
    assert read(write(f"{drive}./x.ckpt", 3)) == on_disk(tmp_path / "x.ckpt") == 3
    assert (train(f"{drive}./run", 3), train(f"{drive}./run", 1)) == (3, 4)
    with tf.Graph().as_default(), v1.Session() as session:
        session.run(tf.Variable(1.0).initializer)
        saver = v1.train.Saver(sharded=True)
        saver.save(session, f"{drive}./model.ckpt")
        saver.restore(session, f"{drive}./model.ckpt")
    assert tf.train.latest_checkpoint(str(tmp_path)) == str(tmp_path / "model.ckpt")
    assert said().count("x.ckpt' has no slash after its drive") == 1


@portable
def test_a_run_in_an_oddly_named_folder_saves_and_resumes(tmp_path, monkeypatch, said):
    monkeypatch.chdir(tmp_path)
    for path in ["runs\temp", "10:52:46" if os.name == "nt" else "e:./run"]:
        assert (train(path, 3), train(path, 1)) == (3, 4)
    folders = ["10%3A52%3A46", "runs%09emp"] if os.name == "nt" else ["e:.", "runs\temp"]
    assert sorted(os.listdir()) == folders
    assert "it contains a tab. If a backslash was meant" in said()


@portable
@pytest.mark.parametrize("suffix", [DATA, ".index"])
def test_restoring_from_one_of_the_files_takes_the_prefix(tmp_path, suffix, said):
    name = write(tmp_path / "c", 3) + suffix
    restored = tf.train.Checkpoint(w=tf.Variable(0.0))
    restored.restore(name).expect_partial()
    key = "w/.ATTRIBUTES/VARIABLE_VALUE"
    assert float(restored.w) == read(name) == tf.train.load_variable(name, key) == 3
    with tf.Graph().as_default(), v1.Session() as session:
        weights = tf.Variable(0.0)
        v1.train.Saver({key: weights}).restore(session, name)
        assert session.run(weights) == 3
    assert said().count("Restoring from its prefix") == 1
    assert read(write(name, 4)) == 4


@portable
def test_only_the_chief_of_several_hosts_is_kept_from_a_temporary_folder(tmp_path, monkeypatch):
    def as_task(kind, cluster=TWO_HOSTS):
        config = {"cluster": cluster, "task": {"type": kind, "index": 0}}
        monkeypatch.setenv("TF_CONFIG", json.dumps(config))
        return train(tmp_path, 1)

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(surefoot.PathError, match="other hosts of this job cannot see"):
        as_task("chief")
    assert as_task("worker") == 1
    assert as_task("chief", {"chief": ["localhost:1"], "worker": ["127.0.0.1:2"]}) == 2
    assert as_task("chief", {"chief": ["a.invalid:1"], "worker": ["b.invalid:1"]}) == 3
    monkeypatch.setenv("SUREFOOT_PROTECT", "warn")
    assert as_task("chief") == 4


@portable
def test_gfile(tmp_path):
    gfile, (a, b) = tf.io.gfile, (str(tmp_path / name) for name in "ab")

    def put(path, text):
        with gfile.GFile(path, "w") as file:
            file.write(text)

    put(a, "new")
    put(b, "old")
    with pytest.raises(tf.errors.AlreadyExistsError):
        gfile.rename(a, b)
    with pytest.raises(tf.errors.NotFoundError):
        gfile.rename(a + "bsent", b, overwrite=True)
    with held(a, b):
        gfile.rename(a, b, overwrite=True)
        with gfile.GFile(b) as file:
            assert (file.read(), gfile.exists(a)) == ("new", False)
        assert gfile.listdir(str(tmp_path)) == ["b"]
        put(b, "newer")
        assert (tmp_path / "b").read_text() == "old"
    wait_until_tidy(tmp_path)
    assert (names_in(tmp_path), (tmp_path / "b").read_text()) == (["b"], "newer")


@portable
def test_copying_over_a_file_keeps_its_handle_and_its_mode(tmp_path):
    (tmp_path / "source").write_bytes(b"new")
    with tempfile.NamedTemporaryFile(dir=tmp_path, delete=False) as file:
        tf.io.gfile.copy(str(tmp_path / "source"), file.name, overwrite=True)
        assert file.read() == b"new"
    mode = os.stat(file.name).st_mode
    tf.io.gfile.copy(str(tmp_path / "source"), file.name, overwrite=True)
    assert os.stat(file.name).st_mode == mode


@portable
def test_a_renamed_folder_takes_along_the_save_that_waits_in_it(tmp_path):
    write(tmp_path / "draft" / "c", 1)
    with held(tmp_path / "draft" / "c.index"):
        write(tmp_path / "draft" / "c", 2)
        tf.io.gfile.rename(str(tmp_path / "draft"), str(tmp_path / "final"))
        assert read(tmp_path / "final" / "c") == on_disk(tmp_path / "final" / "c") == 2
    background.finish_as_at_exit()
    assert names_in(tmp_path) == ["final", "final/c" + DATA, "final/c.index"]


@portable
def test_an_iterators_state_is_not_taken_for_damage(tmp_path, said):
    numbers = iter(tf.data.Dataset.range(9).shuffle(4))
    next(numbers)
    saved = tf.train.Checkpoint(numbers=numbers).save(str(tmp_path / "c"))
    assert (tf.train.latest_checkpoint(str(tmp_path)), said()) == (saved, "")


@portable
def test_a_deleted_run_stays_deleted_for_the_next_process(tmp_path):
    train(tmp_path / "run", 2)
    with held(*files_in(tmp_path / "run")):
        tf.io.gfile.rmtree(str(tmp_path / "run"))
        assert not tf.io.gfile.exists(str(tmp_path / "run"))
        background.start_as_a_new_process()
        assert train(tmp_path / "run", 1) == 1
    wait_until_tidy(tmp_path)
    assert on_disk(tmp_path / "run") == 1


@portable
def test_deleting_a_folder_whose_records_are_being_read(tmp_path):
    with tempfile.TemporaryDirectory(dir=tmp_path) as folder:
        path = os.path.join(folder, "train.tfrecord")
        with tf.io.TFRecordWriter(path) as writer:
            for _ in range(9):
                writer.write(b"record")
        records = iter(tf.data.TFRecordDataset(path))
        next(records)
    assert not os.path.exists(folder)
    assert len(list(records)) == 8


PUBLISH_AND_DIE = """
import itertools, os, shutil, signal, sys
from support import failpoints, toy_library

source, target, last = sys.argv[1:]
steps = itertools.count()

def step(*arguments):
    if next(steps) == int(last):
        os.kill(os.getpid(), signal.SIGKILL)

changes = "open to write", "rename", "remove", "make folder", "remove folder"
for point in (*changes, "flush file", "flush folder"):
    failpoints.before(point, step)
with toy_library.saving_files(target) as staged:
    for suffix in (".index", ".data-00000-of-00001"):
        shutil.copy(source + suffix, staged(suffix))
"""


def test_a_real_kill_at_each_step_of_publishing(tmp_path):
    write(tmp_path / "new", 2)
    restored = []
    for step in range(100):
        prefix = write(tmp_path / str(step) / "c", 1)
        command = [sys.executable, "-c", PUBLISH_AND_DIE, tmp_path / "new", prefix, str(step)]
        status = subprocess.run(command).returncode
        restored.append(read(prefix))
        if status != -9:
            break
    assert status == 0 and step > 15
    assert restored == sorted(restored) and set(restored) == {1, 2}


def test_a_power_cut_right_after_a_save(tmp_path):
    with mounts.mounted(tmp_path / "disk", image=tmp_path / "image") as disk:
        train(disk / "run", 3, keep=1)
        write(disk / "fixed", 1)
        write(disk / "fixed", 2)
        (disk / "temp").mkdir()  # as Estimator exports
        (disk / "temp" / "saved_model.pb").write_text("graph")
        tf.io.gfile.rename(str(disk / "temp"), str(disk / "export"))
        shutil.copy(tmp_path / "image", tmp_path / "cut")
    with mounts.mounted(tmp_path / "after", image=tmp_path / "cut") as disk:
        assert (train(disk / "run", 0), read(disk / "fixed")) == (3, 2)
        assert (disk / "export" / "saved_model.pb").read_text() == "graph"


def test_a_full_disk_raises_and_spares_the_old_checkpoint(tmp_path):
    with mounts.mounted(tmp_path / "disk") as disk:
        write(disk / "c", 1)
        with pytest.raises(surefoot.SaveError, match="disk is full"):
            tf.train.Checkpoint(w=tf.Variable(tf.zeros(3_000_000))).write(str(disk / "c"))
        assert (read(disk / "c"), len(names_in(disk))) == (1, 2)


@pytest.mark.tf210
def test_train_and_evaluate_with_best_exporter(tmp_path, monkeypatch):
    def model(features, mode):
        weight = v1.get_variable("w", initializer=0.0)
        loss = (weight - 10) ** 2
        step = v1.train.GradientDescentOptimizer(0.1).minimize(loss, v1.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, {"y": features["x"] * weight}, loss, step)

    def inputs():
        return tf.data.Dataset.from_tensors({"x": [1.0]}).repeat()

    def serving():
        x = {"x": v1.placeholder(tf.float32, [None])}
        return tf.estimator.export.ServingInputReceiver(x, x)

    def train_to(steps):
        config = tf.estimator.RunConfig(save_checkpoints_steps=2, keep_checkpoint_max=1)
        estimator = tf.estimator.Estimator(model, f"{tmp_path.drive}./run", config)
        best = tf.estimator.BestExporter("best", serving, exports_to_keep=1)
        evaluation = tf.estimator.EvalSpec(inputs, 1, exporters=best, throttle_secs=0)
        tf.estimator.train_and_evaluate(
            estimator, tf.estimator.TrainSpec(inputs, steps), evaluation
        )

    monkeypatch.chdir(tmp_path)
    run = tmp_path / "run"
    train_to(4)
    [first] = (run / "export" / "best").iterdir()
    with held(run / "checkpoint", *run.glob("model.ckpt*"), *files_in(first)):
        train_to(8)
    background.finish_as_at_exit()
    [export] = (run / "export" / "best").iterdir()
    assert surefoot.load(run)["global_step"] == surefoot.load(export)["global_step"] == 8
    assert [path.name for path in run.glob("*.index")] == ["model.ckpt-8.index"]
    assert not list(run.rglob(".surefoot*"))
