import os
import sys

import psutil
import pytest
from support import failpoints
from support.commands import contents, stock_run
from support.runs import child, data_of, flip, train
from support.thresholds import set_thresholds

pytestmark = pytest.mark.portable

HOLDER = """
    import sys
    files = [open(path, "rb") for path in sys.argv[1:]]
    print("ready", flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def findings(command, monkeypatch):
    def findings(path, topic, status=0):
        if topic != "held file":  # Looking through every process is slow.
            failpoints.replace("find holders", lambda paths: {}, monkeypatch)
        found = command("doctor", path, "--json", status=status).json["findings"]
        assert all(finding["remedy"] for finding in found)
        return [f"{f['message']} {f['remedy']}" for f in found if f["topic"] == topic]

    return findings


def test_a_sound_run(tmp_path, command):
    checkpoint = train(tmp_path, [1, 2])[1]
    found = command("doctor", checkpoint.path, "--json").json
    assert (found["path"], found["writable"], found["checkpoints"]) == (str(tmp_path), True, 2)
    assert checkpoint.path.endswith(found["latest"])
    assert found["write_bytes_per_second"] > 0
    assert {finding["topic"] for finding in found["findings"]} <= {"temporary folder"}


def stand_in_for_the_restart_manager(monkeypatch, pid):
    """Wine's names nobody. psutil can list the open files of one known process there."""
    is_open = {file.path for file in psutil.Process(pid).open_files()}
    who = (f"python.exe (pid {pid})",)
    failpoints.replace(
        "ask the restart manager",
        lambda paths: () if is_open.isdisjoint(paths) else who,
        monkeypatch,
    )


def test_holders_are_named_with_what_they_will_break(tmp_path, findings, monkeypatch):
    stock_run(tmp_path, [1])
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "a.tfrecord").write_bytes(b"")
    held = [tmp_path / name for name in ("checkpoint", "ckpt-1.index", "data/a.tfrecord")]
    with child(HOLDER, *held) as holder:
        pids = [holder.pid, *(p.pid for p in psutil.Process(holder.pid).children())]
        if sys.platform == "win32" and "WINEPREFIX" in os.environ:
            stand_in_for_the_restart_manager(monkeypatch, pids[-1])
        state, checkpoint, records = findings(tmp_path, "held file", int(sys.platform == "win32"))
    for finding in (state, checkpoint, records):
        assert "python" in finding.lower()
        assert any(f"(pid {pid})" in finding for pid in pids)
    assert "'checkpoint' open" in state and "Failed to rename" in state
    assert "'ckpt-1.index' open" in checkpoint and "save that step again" in checkpoint
    assert "'data/a.tfrecord' open" in records and "cannot be deleted" in records


def test_only_the_nearest_files_of_a_huge_tree_are_asked_about(tmp_path, findings, monkeypatch):
    stock_run(stock_run(tmp_path, [1]) / "a", [1])
    asked = []
    set_thresholds(monkeypatch, files_asked_about=3)
    failpoints.replace("find holders", lambda paths: asked.extend(paths) or {}, monkeypatch)
    assert "Only the 3 nearest" in findings(tmp_path / "checkpoint", "held file")[0]
    assert sorted(asked) == sorted(str(path) for path in tmp_path.iterdir() if path.is_file())


def test_a_folder_named_checkpoint(tmp_path, findings):
    (tmp_path / "checkpoint").mkdir()
    [finding] = findings(tmp_path, "state file", status=1)
    assert "a folder named 'checkpoint'" in finding and "Rename it" in finding


def test_a_path_relative_to_a_drive(tmp_path, findings, monkeypatch):
    monkeypatch.chdir(tmp_path)
    drive = tmp_path.drive or "e:"
    finding = findings(f"{drive}./model.ckpt", "path", status=1)[-1]
    assert "Failed to create a directory" in finding and f"'{drive}/model.ckpt'" in finding
    assert not contents(tmp_path)


def test_a_temporary_folder(tmp_path, findings, monkeypatch):
    monkeypatch.setenv("TMP", str(tmp_path))
    [finding] = findings(tmp_path / "tmpx", "temporary folder")
    assert "Not found" in finding and "--model_dir" in finding


def test_a_file_in_the_way(tmp_path, findings):
    (tmp_path / "file").write_text("mine")
    assert "is a file, where a folder is needed" in findings(tmp_path / "file" / "a", "path", 1)[0]


def test_damage_leftovers_and_the_state_file(tmp_path, findings):
    first, _, third = train(tmp_path, [1, 2, 3])
    flip(data_of(third), -1)
    (tmp_path / "ckpt.0001.aaaaaa-9.data-00000-of-00001").write_bytes(b"x" * 10)
    data_of(first).write_bytes(b"")
    newest, oldest = findings(tmp_path, "damage", status=1)
    assert "fails its checksum" in newest and "cut short" in oldest
    assert "newest checkpoint that can be used" in findings(tmp_path, "state file", status=1)[0]
    assert "1 item, 10 B" in findings(tmp_path, "leftovers", status=1)[0]


def test_too_little_room_for_a_stock_checkpoint(tmp_path, findings, monkeypatch):
    stock_run(tmp_path, [1])
    failpoints.replace("free space", lambda path: 20, monkeypatch)
    assert "only 20 B is free" in findings(tmp_path, "space", status=1)[0]
