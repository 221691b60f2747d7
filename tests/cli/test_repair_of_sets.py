"""`repair` on the folders that one call of a library saves."""

import os

import pytest
from support.commands import contents
from support.runs import flip
from support.scripts import finish, plain, start

import surefoot

pytestmark = pytest.mark.portable

# Each argument is `folder:value`. The last save is cut off, or with `wait` stands still.
SAVES = """
    import os, pathlib, sys, numpy as np, safetensors.numpy
    from support.toy_library import saving_a_checkpoint
    *saves, ending = sys.argv[1:]
    for number, (folder, value) in enumerate(each.split(":") for each in saves):
        with saving_a_checkpoint(folder, needs=["model.safetensors"]):
            os.makedirs(folder, exist_ok=True)
            pathlib.Path(folder, "config.json").write_text('{"model_type": "%s"}' % value)
            if number == len(saves) - 1 and ending != "finish":
                print(flush=True)
                sys.stdin.read()
                os._exit(9)
            weights = {"w": np.full(9000, int(value))}
            safetensors.numpy.save_file(weights, f"{folder}/model.safetensors", {"format": "pt"})
"""


def remedies(command, folder):
    findings = command("doctor", folder, "--json", status=1).json["findings"]
    return " ".join(finding["remedy"] for finding in findings)


@pytest.mark.parametrize("given", ["out", "out/best"])
def test_the_earlier_set_is_put_back(tmp_path, command, given):
    assert plain(SAVES, tmp_path, "out/best:1", "out/best:2", "die").returncode == 9
    assert "`surefoot repair`" in remedies(command, tmp_path)
    assert "put back" in command("repair", tmp_path / given).out
    assert surefoot.load(tmp_path / "out/best")["model"]["w"][0] == 1
    assert '"1"' in (tmp_path / "out/best/config.json").read_text()
    assert "1 verified" in command("verify", tmp_path / "out").out


def test_an_unfinished_first_save_is_set_aside_once_its_writer_has_gone(tmp_path, command):
    out = tmp_path / "out"
    writer = start(SAVES, tmp_path, "out/step-1:1", "out/step-2:2", "wait", stdin=-1)
    try:
        writer.stdout.readline()
        before = contents(out)
        assert "is saving in" in command("repair", out, status=1).out
        assert "is saving in" in command("repair", "--accept", out / "step-2", status=1).err
        assert contents(out) == before
    finally:
        finish(writer)
    assert "`surefoot repair`" in remedies(command, out)
    said = command("repair", out).out
    [item] = command("ls", out, "--json").json["aside"]
    assert item["path"] in said and item["original"] == str(out / "step-2")
    assert "config.json" in os.listdir(item["path"])
    assert sorted(os.listdir(out)) == [".surefoot-aside", "step-1"]


def test_accept_seals_a_folder_as_it_is(tmp_path, command):
    assert plain(SAVES, tmp_path, "best:1", "finish").returncode == 0
    flip(weights := (best := tmp_path / "best") / "model.safetensors", 5000)
    changed = weights.read_bytes()
    assert "repair --accept" in remedies(command, best)
    command("repair", best, status=1)
    command("verify", best, status=1)

    assert "Sealed" in command("repair", "--accept", best).out
    assert "1 verified" in command("verify", best).out
    assert weights.read_bytes() == changed
    flip(weights, 6000)
    command("verify", best, status=1)

    assert "no folder" in command("repair", "--accept", weights, status=1).err
    assert "no checkpoint" in command("repair", "--accept", tmp_path, status=1).err
    command("repair", "--accept", best, "--output", "x", status=2)
