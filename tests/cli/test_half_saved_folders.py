"""A script's own folder for a step, which a kill has left with half its files."""

import json
import os
import pickle
import sys

import pytest
from support.commands import contents
from support.forgeries import begin_a_save
from support.scripts import finish, protected, said, start

import surefoot

pytestmark = pytest.mark.portable

BOTH = "model.pkl optimizer.pkl"


def lay_out(out, folders):
    """A name that ends in `!` stands for an empty file."""
    for folder, files in folders.items():
        (out / folder).mkdir(parents=True)
        for name in files.split():
            (path := out / folder / name.rstrip("!")).parent.mkdir(exist_ok=True)
            path.write_bytes(b"" if name.endswith("!") else pickle.dumps(folder))
    return out


def warnings(command, folder):
    findings = command("doctor", folder, "--json").json["findings"]
    return [finding for finding in findings if finding["topic"] == "half saved"]


@pytest.mark.parametrize(
    ("folders", "lacked"),
    [
        ({"8": BOTH, "9": BOTH, "10": "model.pkl"}, "optimizer.pkl"),
        ({"step-100": BOTH, "step-200": "model.pkl optimizer.pkl.tmp"}, "optimizer.pkl"),
        ({"epoch1": BOTH, "epoch2": ""}, "model.pkl"),
        ({"1": "w.pkl state.json", "2": "w.pkl state.json!"}, "state.json"),
        ({"01": "w-01.pkl m-01.pkl", "02": "w-02.pkl"}, "m-02.pkl"),
        ({"1": "a/w.pkl b/w.pkl", "2": "a/w.pkl"}, "b/w.pkl"),
    ],
)
def test_doctor_names_it_and_repair_keeps_it_out_of_sight(tmp_path, command, folders, lacked):
    out, (*whole, last) = lay_out(tmp_path / "out", folders), folders
    [finding] = warnings(command, tmp_path)
    assert finding["level"] == "warning"
    assert str(out / last) in finding["message"] and lacked in finding["message"]
    assert f"repair` on '{out}'" in finding["remedy"]

    before, aside = contents(out / last), out / ".surefoot-aside" / "kept-1" / last
    assert str(aside) in command("repair", out).out
    assert aside.is_dir() and contents(aside) == before
    assert sorted(os.listdir(out)) == sorted([".surefoot-aside", *whole])
    assert not warnings(command, tmp_path)


@pytest.mark.parametrize(
    "folders",
    [
        {"1": "model.pkl"},
        {"1": BOTH, "2": "model.pkl", "3": BOTH},
        {"1": "model.pkl", "2": f"{BOTH} best.pkl", "3": BOTH},
        {"1": f"{BOTH} eval.json", "2": BOTH},
        {"1": BOTH, "2": "weights.pkl optimizer.pkl"},
        {"1": "rank0.pkl rank1.pkl", "2": "rank0.pkl rank1.pkl"},
        {"seed-1": BOTH, "seed-2": "model.pkl"},
        {"0": "a.txt b.txt", "1": "a.txt"},
    ],
)
def test_folders_that_differ_for_other_reasons_are_left_alone(tmp_path, command, folders):
    before = contents(lay_out(tmp_path, folders))
    assert not warnings(command, tmp_path)
    command("repair", tmp_path, status=1)  # It finds nothing to repair.
    assert contents(tmp_path) == before


def test_a_folder_in_which_a_save_is_under_way_is_left_alone(tmp_path, command):
    for writer in ("protected", "run"):
        lay_out(tmp_path / writer, {"1": BOTH, "2": "model.pkl"})
    begin_a_save(tmp_path / "protected/2/optimizer.pkl")
    with surefoot.Run(tmp_path / "run/2") as run:
        run.save(1, {"a": 1})
        run.wait()
        for name in os.listdir(tmp_path / "run/2"):
            if name.startswith("ckpt"):
                os.remove(tmp_path / "run/2" / name)
        assert not warnings(command, tmp_path)
        for writer in ("protected", "run"):
            command("repair", tmp_path / writer, status=1)
            assert (tmp_path / writer / "2/model.pkl").exists()


@pytest.mark.skipif(sys.platform == "win32", reason="Wine names no holder")
def test_a_folder_that_a_plain_script_is_writing_to_is_left_alone(tmp_path, command):
    out = lay_out(tmp_path / "out", {"1": BOTH, "2": "model.pkl"})
    code = "file = open('out/2/optimizer.pkl', 'wb'); print(flush=True); input()"
    writer = start(code, tmp_path, stdin=-1)
    try:
        writer.stdout.readline()
        assert "has a file open" in command("repair", out, status=1).out
    finally:
        finish(writer)
    assert (out / "2/model.pkl").exists()


def test_a_failed_open_names_it_and_is_still_the_same_error(tmp_path):
    lay_out(tmp_path / "out", {"1": BOTH, "2": "model.pkl"})
    code = """
        import json
        def failure(path):
            try:
                open(path, "rb")
            except FileNotFoundError as error:
                return [error.errno, error.filename, str(error).count("surefoot repair")]
        print(json.dumps([failure("out/2/optimizer.pkl"), failure("out/2/typo.pkl")]))
    """
    found = json.loads(said(protected(code, tmp_path)))
    assert found == [[2, "out/2/optimizer.pkl", 1], [2, "out/2/typo.pkl", 0]]


STEP_FOLDERS = """
    import glob, json, os, sys, numpy as np
    from safetensors.numpy import load_file, save_file
    if "resume" in sys.argv:
        latest = max(glob.glob("out/*"))
        try:
            found = [load_file(f"{latest}/{name}.safetensors") for name in ("model", "optimizer")]
        except FileNotFoundError as error:
            sys.exit(print(json.dumps(str(error))))
        sys.exit(print(json.dumps([int(each["w"][0]) for each in found])))
    for step in (1, 2, 3):
        os.makedirs(f"out/{step}")
        save_file({"w": np.full(9, step)}, f"out/{step}/model.safetensors")
        if step == 3:
            os._exit(9)
        save_file({"w": np.full(9, step)}, f"out/{step}/optimizer.safetensors")
"""


def test_the_failed_load_names_it_and_after_repair_the_script_resumes(tmp_path, command):
    assert protected(STEP_FOLDERS, tmp_path).returncode == 9
    error = json.loads(said(protected(STEP_FOLDERS, tmp_path, "resume")))
    assert f"'{tmp_path / 'out' / '3'}' lacks 'optimizer.safetensors'" in error
    assert "surefoot repair" in error
    command("repair", tmp_path / "out")
    assert len(list(tmp_path.rglob("model.safetensors"))) == 3
    assert said(protected(STEP_FOLDERS, tmp_path, "resume")) == "[2, 2]"
