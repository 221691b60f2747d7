"""What protection has set aside, as the commands see it."""

import os
import re
import sys

import numpy as np
import pytest
from support.commands import contents, use_terminal
from support.forgeries import begin_a_save, set_aside
from support.runs import steps_in, train
from support.thresholds import set_thresholds

pytestmark = pytest.mark.portable


def save(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez(path, w=np.full(100, value))
    return path


def put_aside(path, kind, value):
    return set_aside(save(path, value), kind)


@pytest.fixture
def out(tmp_path):
    """A script's folder with a run below it, and something of each kind aside."""
    out = tmp_path / "out"
    train(out / "run", [1, 2])
    put_aside(out / "step-1.npz", "earlier", 0)
    put_aside(out / "step-8.npz", "unfinished", 8)
    save(out / "step-1.npz", 1)
    save(out / "run/9/w.npz", 9)
    set_aside(out / "run/9", "kept")
    save(out / ".surefoot-aside/0a1b2c3d/old/step-7.npz", 7)  # as the first release's mirror did
    return out


@pytest.mark.parametrize("name", ["ls", "doctor"])
def test_it_is_listed_with_its_kind_and_size(out, command, name):
    size = (out / "step-1.npz").stat().st_size
    expected = [
        (".surefoot-aside/0a1b2c3d/old", "kept", "old"),
        (".surefoot-aside/earlier/step-1.npz", "earlier", "step-1.npz"),
        (".surefoot-aside/unfinished/step-8.npz", "unfinished", "step-8.npz"),
        ("run/.surefoot-aside/kept-1/9", "kept", "run/9"),
    ]
    assert command(name, out, "--json").json["aside"] == [
        {"path": str(out / path), "kind": kind, "bytes": size, "original": str(out / original)}
        for path, kind, original in expected
    ]
    lines = command(name, out).out.splitlines()
    for path, kind, _ in expected:
        assert any(line.startswith(str(out / path)) and f" {kind} " in line for line in lines)


def test_ls_says_when_it_has_not_searched_everywhere(out, command, monkeypatch):
    set_thresholds(monkeypatch, folders_searched_by_ls=1)
    report = command("ls", out, "--json").json
    assert len(report["aside"]) == 3
    assert "nearest folders" in report["notes"][0]


def test_it_is_no_checkpoint_of_the_folder_but_opens_by_its_path(out, tmp_path, command):
    assert [row["step"] for row in command("ls", out, "--json").json["checkpoints"]] == [1]
    assert command("show", out, "--json").json["path"] == str(out / "step-1.npz")
    assert command("doctor", out, "--json").json["others"] == 1
    assert len(command("verify", out, "--json").json["results"]) == 3
    command("cp", out, tmp_path / "copy")
    assert not any("aside" in name for name in contents(tmp_path / "copy"))

    aside = out / ".surefoot-aside/unfinished/step-8.npz"
    assert command("show", aside, "--json").json["step"] == 8
    assert "1 verified" in command("verify", out / "run/.surefoot-aside/kept-1/9").out
    command("export", aside, tmp_path / "w.npz")
    assert np.load(tmp_path / "w.npz")["w"][0] == 8


def test_only_prune_aside_clears_it_and_it_clears_nothing_else(out, command):
    (out / ".surefoot-aside/notes.txt").write_text("mine")
    save(out / ".surefoot-aside/mine/w.npz", 3)
    command("prune", out / "run", "--last=1", "--yes")
    assert (out / "run/.surefoot-aside/kept-1/9/w.npz").exists()
    train(out / "run", [3, 4])
    steps, before = steps_in(out / "run"), contents(out)

    plan = command("prune", out, "--aside", "--dry-run", "--json").json
    assert (len(plan["planned"]), plan["deleted"], plan["notes"]) == (4, [], [])
    assert plan["planned"][-1]["files"] == ["run/.surefoot-aside/kept-1/9/w.npz"]
    assert "no terminal" in command("prune", out, "--aside", status=2).err
    command("prune", out, "--aside", "--last=1", "--yes", status=2)
    assert "Pass the folder" in command("prune", out / ".surefoot-aside", "--aside", status=1).err
    assert "no folder" in command("prune", out / "typo", "--aside", status=1).err
    assert contents(out) == before

    assert "Deleted 4 items" in command("prune", out, "--aside", "--yes").out
    ours = ("aside/earlier", "aside/unfinished", "aside/0a1b2c3d", "run/.surefoot-aside")
    assert contents(out) == {n: d for n, d in before.items() if not any(o in n for o in ours)}
    assert steps_in(out / "run") == steps


@pytest.mark.parametrize("successor", [None, b"", b"PK\3\4 cut", b"of no known format"])
def test_the_plan_says_when_an_earlier_version_may_be_the_only_one(tmp_path, command, successor):
    where = put_aside(tmp_path / "last.npz", "earlier", 1)
    if successor is not None:
        (tmp_path / "last.npz").write_bytes(successor)
    [note] = command("prune", tmp_path, "--aside", "--dry-run", "--json").json["notes"]
    assert where in note
    said = command("prune", tmp_path, "--aside", "--yes").out
    assert said.index("may be the only whole version") < said.index("Deleted 1 item")


def test_what_has_changed_since_the_plan_stays(out, command, monkeypatch):
    def change_and_confirm():
        (out / "step-1.npz").write_bytes(b"")
        save(out / "run/.surefoot-aside/kept-1/9/more.npz", 1)
        put_aside(out / "late.npz", "kept", 1)
        return "y"

    use_terminal(monkeypatch, answer=change_and_confirm)
    said = command("prune", out, "--aside").out
    kept = [".surefoot-aside/earlier/step-1.npz", "run/.surefoot-aside/kept-1/9"]
    assert sorted(re.findall("'(.*)' stays after all", said)) == kept
    assert "Deleted 2 items" in said
    assert all((out / name).exists() for name in kept)
    assert not list(out.rglob("step-[78].npz")) and list(out.rglob("late.npz"))


def test_an_earlier_version_stays_while_a_save_is_under_way(tmp_path, command):
    where = put_aside(tmp_path / "last.npz", "earlier", 1)
    begin_a_save(tmp_path / "last.npz")
    assert "under way" in command("prune", tmp_path, "--aside", "--yes").out
    assert os.path.exists(where)


@pytest.mark.skipif(sys.platform == "win32", reason="Making links takes a privilege")
def test_no_link_is_followed(tmp_path, command):
    out, outside = tmp_path / "out", tmp_path / "outside"
    put_aside(outside / "w.npz", "kept", 1)
    save(outside / "w.npz", 2)
    links = {
        "linked": outside,
        "a/.surefoot-aside": outside / ".surefoot-aside",
        "b/.surefoot-aside/kept-1": outside,
        "c/.surefoot-aside/kept-1/folder": outside,
        "c/.surefoot-aside/kept-2/3/inner": outside,
        "c/.surefoot-aside/kept-2/3/file": outside / "w.npz",
        "c/.surefoot-aside/kept-2/3/dangling": outside / "gone",
    }
    for name, target in links.items():
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (out / name).symlink_to(target)
    before = contents(outside)
    assert "Deleted 2 items, 0 " in command("prune", out, "--aside", "--yes").out
    assert contents(outside) == before
    assert os.listdir(out / "c") == []
