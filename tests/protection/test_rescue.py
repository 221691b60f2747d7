"""Which rescued saves are kept, and which are moved in. The disk is really full."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support.forgeries import rescue_folder_of
from support.mounts import mounted
from support.scripts import protected, said

SAVES = """
    import sys, numpy as np, safetensors.numpy
    for path in sys.argv[2:]:
        try:
            safetensors.numpy.save_file({"w": np.full(500_000, int(sys.argv[1]), "f4")}, path)
        except OSError as error:
            print(error.errno, error.rescued)
"""
ANY_SCRIPT = "print('ran')"


def fill(disk):
    (disk / "data").write_bytes(bytes(13_000_000))


def first_weight(path):
    return load_file(path)["w"][0]


def test_it_never_replaces_the_file_of_another_experiment(tmp_path, small_disk):
    for name in ("out", "baseline"):
        (small_disk / name).mkdir()
    save_file({"w": np.full(9, 7, "f4")}, small_disk / "baseline/model.safetensors")
    fill(small_disk)
    failed = protected(SAVES, tmp_path, 1, small_disk / "out/model.safetensors")
    code, rescued = said(failed).split()
    (small_disk / "data").unlink()
    shutil.rmtree(small_disk / "out")
    (small_disk / "baseline").rename(small_disk / "out")
    assert "To go on from it, copy" in protected(ANY_SCRIPT, tmp_path).stderr
    assert first_weight(small_disk / "out/model.safetensors") == 7
    assert (code, first_weight(rescued)) == ("28", 1)


def test_a_job_that_fails_again_and_again_keeps_its_latest_save_only(
    tmp_path, small_disk, rescue_root
):
    fill(small_disk)
    for step in (1, 2, 3):
        said(protected(SAVES, tmp_path, step, small_disk / "model.safetensors"))
    assert [*map(first_weight, rescue_root.rglob("*.safetensors"))] == [3]
    (small_disk / "data").unlink()
    assert "is back" in protected(ANY_SCRIPT, tmp_path).stderr
    assert first_weight(small_disk / "model.safetensors") == 3
    assert not list(rescue_root.iterdir())


def test_saves_for_other_paths_are_kept_too_and_stay(tmp_path, small_disk, rescue_root):
    fill(small_disk)
    paths = [small_disk / f"layer-{number}.safetensors" for number in (1, 2)]
    said(protected(SAVES, tmp_path, 1, *paths))
    (small_disk / "data").unlink()
    assert "the two may not match" in protected(ANY_SCRIPT, tmp_path).stderr
    assert len([*rescue_root.rglob("*.safetensors")]) == 2
    assert not any(path.exists() for path in paths)


def test_ever_new_names_do_not_fill_the_local_disk(tmp_path, small_disk, monkeypatch):
    fill(small_disk)
    with mounted(tmp_path / "local", options="size=14000000") as local:
        monkeypatch.setenv("SUREFOOT_RESCUE", str(local / "rescue"))
        paths = [small_disk / f"step-{step}.safetensors" for step in range(8)]
        assert said(protected(SAVES, tmp_path, 1, *paths)) == "28 None"
        assert shutil.disk_usage(local).free > 4_000_000


@pytest.mark.portable
def test_a_save_that_an_earlier_release_rescued_is_named_and_never_lost(tmp_path):
    code = """
        import os
        from support import background
        path = os.path.abspath("out/last.pkl")
        background.take_back_rescued(os.path.dirname(path))
        print(background.rescue_a_save(path, lambda to: open(to, "w").close()) is not None)
    """
    (folder := tmp_path / "out").mkdir()
    kept = rescue_folder_of(folder) / "script-abcdef01"
    shutil.copytree(Path(__file__).parents[1] / "fixtures/rescued-1/script", kept)
    done = protected(code, tmp_path)
    assert said(done) == "True" and "To go on from it, copy" in done.stderr
    assert pickle.loads((kept / "last.pkl").read_bytes()) == 7
    assert not list(folder.iterdir())


@pytest.mark.portable
def test_a_rescued_set_never_deletes_a_file_that_its_save_would_only_have_updated(tmp_path):
    code = """
        import os, pathlib
        from support import background

        def write(to):  # as PEFT does where it finds no model card
            os.makedirs(to)
            pathlib.Path(to, "adapter.dat").write_text("2")
            pathlib.Path(to, "README.md").write_text("a template")

        background.note_as_used(path := os.path.abspath("out"))
        print(background.rescue_a_save(path, write, ["adapter.dat"]))
    """
    (folder := tmp_path / "out").mkdir()
    (folder / "adapter.dat").write_text("1")
    (folder / "README.md").write_text("my notes")
    said(protected(code, tmp_path))
    told = protected(ANY_SCRIPT, tmp_path).stderr
    assert [path.read_text() for path in folder.rglob("adapter.dat")] == ["2"]
    assert (folder / ".surefoot-aside/kept-1/README.md").read_text() == "my notes"
    assert "is back" in told and "kept-1" in told
