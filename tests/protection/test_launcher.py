"""`surefoot run` behaves as `python` does."""

import os
import signal
import socket
import subprocess
import sys

import psutil
import pytest
from support.protected import RUN, names_in, run, wait_until

portable = pytest.mark.portable
PYTHON = [sys.executable]

DESCRIBE = """
import sys
heavy = {"numpy", "google.protobuf", "tensorflow", "torch", "typer"} & set(sys.modules)
print(sys.argv, sys.path, __name__, __file__, __spec__ and __spec__.name, heavy)
def fail():
    raise KeyError("from the script")
fail()
"""

SAVE = """
import sys
from support.clock import set_waits
from support.protected import held
from support.toy_library import saving_files

set_waits(CALL=0.01)

def save(text):
    with saving_files(sys.argv[1]) as staged, open(staged(), "w") as file:
        file.write(text)

def main():
    global holder
    save("old")
    holder = held(sys.argv[1])
    holder.__enter__()
    save("new")
"""
READ = "import sys; from support.toy_library import path_to_load; p = path_to_load(sys.argv[1])"


def script(folder, text, name="script.py"):
    (folder / name).write_text(text)
    return folder / name


@portable
@pytest.mark.parametrize("way", [["script.py"], ["-m", "script"]])
def test_the_script_cannot_tell_the_difference(tmp_path, way):
    script(tmp_path, DESCRIBE)
    arguments = [*way, "--help", "--warn-only", "--", "a b", "*", "", 'q"', "~"]
    ours, python = (run(*arguments, command=each, cwd=tmp_path) for each in (RUN, PYTHON))
    assert (ours.returncode, ours.stdout, ours.stderr) == (1, python.stdout, python.stderr)
    assert "from the script" in ours.stderr


@portable
def test_wrong_usage(tmp_path):
    for arguments, words in [
        ([], "Missing argument"),
        (["absent.py"], "no script 'absent.py'"),
        (["--warn", "x.py"], "'--warn' is not an option"),
        (["--patience"], "requires an argument"),
        (["--patience", "nan", "-m", "x"], "0 or more seconds"),
    ]:
        done = run(*arguments)
        assert done.returncode == 2 and words in done.stderr and "Traceback" not in done.stderr


@pytest.mark.patient
def test_patience_reaches_children_and_outlasts_a_bare_protect(tmp_path):
    text = """
import subprocess, sys, surefoot
SHOW = "from support import background; print(background.patience())"
for options in ({}, {"patience": 7}):
    surefoot.protect(**options)
    subprocess.run([sys.executable, "-c", SHOW])
"""
    for flags, first in [([], 600.0), (["--patience", "2.5"], 2.5), (["--patience=0"], 0.0)]:
        assert run(*flags, script(tmp_path, text)).stdout == f"{first}\n7.0\n"


@portable
def test_children_are_protected_and_the_status_is_the_scripts(tmp_path):
    text = """
import multiprocessing, shutil, subprocess, sys
CHECK = "import shutil; assert shutil.rmtree.__wrapped__"
if __name__ == "__main__":
    subprocess.run([sys.executable, "-c", CHECK], check=True)
    for method in multiprocessing.get_all_start_methods():
        child = multiprocessing.get_context(method).Process(target=exec, args=(CHECK, {}))
        child.start()
        child.join()
        assert child.exitcode == 0
    sys.exit(37)
"""
    done = run(script(tmp_path, text))
    assert (done.returncode, done.stderr) == (37, "")


def test_torchrun_workers_are_protected(tmp_path):
    script(tmp_path, "import os, shutil; shutil.rmtree.__wrapped__; os.mkdir(os.environ['RANK'])")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    done = run("-m", "torch.distributed.run", *options, "script.py", cwd=tmp_path)
    assert names_in(tmp_path) == ["0", "1", "script.py"], done.stderr


def test_the_environments_own_sitecustomize_still_runs(tmp_path):
    script(tmp_path, "print('mine')", "sitecustomize.py")
    paths = os.pathsep.join([str(tmp_path), os.environ["PYTHONPATH"]])
    done = run(script(tmp_path, ""), env={**os.environ, "PYTHONPATH": paths})
    assert done.stdout == "mine\n" * 2  # once in the launcher


@portable
def test_ending_the_launcher_ends_the_script(tmp_path):
    waiting = script(tmp_path, "import os, time; print(os.getpid(), flush=True); time.sleep(200)")
    with subprocess.Popen([*RUN, str(waiting)], stdout=subprocess.PIPE) as process:
        pid = int(process.stdout.readline())
        process.terminate()
        assert process.wait() == (1 if os.name == "nt" else -signal.SIGTERM)
        wait_until(lambda: pid not in psutil.pids())


@portable
def test_a_save_that_is_still_waiting_at_exit(tmp_path):
    path = tmp_path / "run" / "model"
    done = run(script(tmp_path, SAVE + "main()"), path)
    [staged] = path.parent.glob(".surefoot-*/model")
    assert (done.returncode, path.read_text(), staged.read_text()) == (120, "old", "new")
    assert f"The new one is whole at '{staged}'" in done.stderr
    assert os.name == "nt" or "'viewer (pid 77)' has" in done.stderr

    done = run(script(tmp_path, READ), path)
    assert (done.returncode, path.read_text(), names_in(path.parent)) == (0, "new", ["model"])
    assert "Finished the save" in done.stderr


def test_a_file_that_was_loaded_before_another_process_left_a_newer_one(tmp_path):
    path = tmp_path / "run" / "model"
    path.parent.mkdir()
    path.write_text("first")
    os.utime(path.parent, (1, 1))
    trainer = [sys.executable, str(script(tmp_path, SAVE + "main()", "train.py")), str(path)]
    text = f"{READ}; import subprocess; subprocess.run({trainer!r})\n{READ}; print(open(p).read())"
    assert run(script(tmp_path, text), path).stdout == "new\n"


def test_what_was_left_never_replaces_a_later_save(tmp_path):
    path = tmp_path / "run" / "model"
    run(script(tmp_path, SAVE + "main()"), path)
    path.write_text("saved without protection")
    os.utime(path, (path.stat().st_mtime + 1,) * 2)
    assert "so the save is kept in" in run(script(tmp_path, READ), path).stderr
    assert path.read_text() == "saved without protection"


def test_a_forked_child_with_a_save_still_waiting(tmp_path):
    fork = "import multiprocessing as m; c = m.get_context('fork').Process(target=main)"
    text = f"{SAVE}{fork}; c.start(); c.join(); print(c.exitcode)"
    done = run(script(tmp_path, text), tmp_path / "model")
    assert done.stdout == "120\n" and "still the OLD version" in done.stderr


def test_a_missing_seam_is_said_once(tmp_path):
    (tmp_path / "torch").mkdir()
    script(tmp_path / "torch", "def load(f): pass", "serialization.py")
    script(tmp_path / "torch", "from . import serialization", "__init__.py")
    (tmp_path / "tensorflow").mkdir()
    script(tmp_path / "tensorflow", "", "__init__.py")
    done = run(script(tmp_path, "import tensorflow, torch; print('carried on')"))
    assert done.stdout == "carried on\n"
    assert done.stderr.count("Unprotected: torch.save.") == 1
    assert done.stderr.count("Unprotected: tf.train.Checkpoint.") == 1
    assert "torch.save in this version of torch" in done.stderr.splitlines()[-1]


def test_protect_after_the_imports_as_in_a_notebook(tmp_path):
    text = """
import os, tensorflow as tf, surefoot
from tensorflow.compat.v1.train import get_checkpoint_state
tf.train.get_checkpoint_state
surefoot.protect()
surefoot.protect()
tf.train.Checkpoint(w=tf.Variable(1.0)).save("run/c")
os.remove("run/checkpoint")
for get in (get_checkpoint_state, tf.train.get_checkpoint_state):
    print(get("run").model_checkpoint_path)
assert not hasattr(get.__wrapped__, "__wrapped__")
"""
    done = run(script(tmp_path, text), command=PYTHON, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "run/c-1\n" * 2), done.stderr
    assert "Unprotected" not in done.stderr


@portable
def test_a_script_that_saves_nothing_loads_next_to_nothing(tmp_path):
    text = (
        "import argparse, shutil, sys; argparse.ArgumentParser().parse_args(); print(*sys.modules)"
    )
    ours, python = (run(script(tmp_path, text), command=each) for each in (RUN, PYTHON))
    added = set(ours.stdout.split()) - set(python.stdout.split())
    assert "surefoot.protection" in added and len(added) < 20, added
    assert ours.stderr == ""


@portable
def test_the_summary_counts_the_saves_those_of_exit_handlers_included(tmp_path):
    text = """
import atexit
atexit.register(lambda: save())
import numpy, safetensors.numpy
def save():
    safetensors.numpy.save_file({"w": numpy.ones(1)}, "m.safetensors")
save()
"""
    done = run(script(tmp_path, text), cwd=tmp_path)
    assert done.stderr.strip() == "surefoot: protected 2 saves (2 by safetensors)."
