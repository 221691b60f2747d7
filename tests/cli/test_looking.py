"""`ls`, `show`, `verify` and `diff`."""

import json
import math
import tracemalloc

import numpy as np
import pytest
from support.commands import contents, stock_run, use_terminal, write_stock
from support.forgeries import as_a_later_release
from support.runs import data_of, flip, index_of, state_at, train
from support.thresholds import set_thresholds

import surefoot

pytestmark = pytest.mark.portable

CUTS = {"m": [((0, 3), (0, 2), (0, -1)), ((0, 3), (2, 3), (0, -1)), ((3, 4), (0, -1), (0, -1))]}


def save(folder, state, step=1, **metrics):
    with surefoot.Run(folder) as run:
        return run.save(step, state, metrics=metrics).result()


def write_records(path, count=20, **options):
    with surefoot.RecordWriter(path, **options) as writer:
        for number in range(count):
            writer.write({"label": number, "text": "x" * 10})
    return path


def test_ls_says_why_each_is_kept(tmp_path, command):
    with surefoot.Run(
        tmp_path, keep=surefoot.Keep(last=2, best=1, metric="acc", mode="max")
    ) as run:
        for step, score in enumerate([0.1, 0.9, 0.3, math.nan, 0.2], 1):
            run.save(step, state_at(step), metrics={"acc": score})
    for checkpoint in surefoot.watch(tmp_path, timeout=0):
        checkpoint.report({"late": 7})
        rows = command("ls", tmp_path, "--json").json["checkpoints"]
    assert [(row["step"], row["kept"], row["metrics"]) for row in rows] == [
        (2, ["best"], {"acc": 0.9}),
        (4, ["last"], {"acc": "nan"}),
        (5, ["latest", "in use"], {"acc": 0.2, "late": 7}),
    ]
    assert rows[2]["bytes"] == sum(f(checkpoint).stat().st_size for f in (data_of, index_of))
    assert "acc   █ ▁  0.9 to 0.2" in command("ls", tmp_path).out


def test_ls_shows_damage_and_does_not_call_it_the_latest(tmp_path, command):
    _, second, third = train(tmp_path, [1, 2, 3])
    data_of(second).unlink()
    index_of(third).write_bytes(b"torn")
    rows = command("ls", tmp_path, "--json", status=1).json["checkpoints"]
    assert [row["kept"] for row in rows] == [["latest"], ["damaged"], ["damaged"]]


def test_the_save_that_a_run_died_in_is_shown(tmp_path, command):
    (tmp_path / "ckpt.0002.aaaaaa-2.pending").touch()
    (tmp_path / "ckpt.0002.aaaaaa-2.data-00000-of-00001").write_bytes(b"half")
    assert "0 verified" in command("verify", tmp_path, status=1).out
    (unfinished := tmp_path / "ckpt-3_temp").mkdir()
    (unfinished / "part-00000-of-00001.index").touch()
    write_stock(tmp_path / "ckpt-1", {"w": np.ones(1)})
    listed = command("ls", tmp_path, "--json").json
    assert [(row["step"], row["kept"]) for row in listed["checkpoints"]] == [
        (1, ["latest"]),
        (2, ["unfinished"]),
    ]
    assert "ckpt-3_temp" in listed["notes"][0]
    results = command("verify", tmp_path, "--json").json["results"]
    assert [result["status"] for result in results] == ["ok", "unfinished"]


def test_a_narrow_terminal_still_gets_tables(tmp_path, command, monkeypatch):
    metrics = dict.fromkeys(["loss", "accuracy", "val_loss", "val_accuracy"], 0.12345)
    name = save(tmp_path, {}, **metrics).path[-18:]
    use_terminal(monkeypatch, columns=80)
    lines = command("ls", tmp_path).out.splitlines()
    assert lines[0].split() == ["step", "age", "size", *metrics, "kept"]
    assert lines[3:5] == ["step  name", f"   1  {name}"]
    use_terminal(monkeypatch, columns=21)
    assert "val_loss: 0.1235" in " ".join(command("ls", tmp_path).out.split())


def test_a_newer_format_is_not_called_damaged(tmp_path, command):
    with as_a_later_release():
        save(tmp_path, {})
    assert command("ls", tmp_path, "--json", status=1).json["checkpoints"][0]["kept"] == [
        "unreadable"
    ]
    assert "Upgrade Surefoot" in command("repair", tmp_path, status=1).err


def test_looking_leaves_nothing(tmp_path, command):
    train(tmp_path / "ours", [1, 2])
    (tmp_path / "ours" / ".surefoot").rmdir()
    stock_run(tmp_path / "stock", [1, 2])
    before = contents(tmp_path)
    for folder in (tmp_path / "ours", tmp_path / "stock"):
        for words in (["ls"], ["show", "--stats"], ["verify"], ["diff", folder], ["doctor"]):
            command(*words, folder)
    command("doctor", tmp_path / "not" / "yet")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["ls", "show", "verify", "repair", "prune"])
def test_a_wrong_path_is_named(tmp_path, command, name):
    outcome = command(name, tmp_path / "typo", status=1)
    assert "There is no" in outcome.out + outcome.err
    assert "typo" in outcome.out + outcome.err
    assert not contents(tmp_path)
    command(name, status=2)


def test_names_from_files_stay_text(tmp_path, command):
    name = "\x1b[2J[bold]x\n"
    save(tmp_path / "a", {"k": name}, **{name: 1.0})
    write_stock(tmp_path / "b" / "ckpt", {name: np.zeros(1)})
    with surefoot.RecordWriter(tmp_path / "r") as writer:
        writer.write({"[bold]": name})
    for words, status in (
        (["ls", tmp_path / "a"], 0),
        (["show", tmp_path / "a"], 0),
        (["show", tmp_path / "b"], 0),
        (["show", tmp_path / "r"], 0),
        (["diff", tmp_path / "a", tmp_path / "b"], 1),
    ):
        assert r"\x1b[2J[bold]x\n" in command(*words, status=status).out


@pytest.mark.parametrize("block", [1, 5, 12, 30, 1000])
def test_sliced_tensors_stream_in_order(tmp_path, command, monkeypatch, block):
    set_thresholds(monkeypatch, tensor_block_bytes=block)
    whole = np.random.default_rng(0).normal(1e6, 1, (7, 5, 4))
    write_stock(tmp_path / "sliced", {"m": whole}, CUTS)
    write_stock(tmp_path / "whole", {"m": whole})
    command("diff", tmp_path / "sliced", tmp_path / "whole")
    command("export", tmp_path / "sliced", tmp_path / "m.npz")
    with np.load(tmp_path / "m.npz") as exported:
        np.testing.assert_array_equal(exported["m"], whole)
    found = command("show", tmp_path / "sliced", "--stats", "--json").json["tensors"]["m"]
    expected = {name: getattr(whole, name)() for name in ("min", "max", "mean", "std")}
    assert found["statistics"] == pytest.approx(expected | {"nan": 0, "inf": 0}, rel=1e-8)

    flip(tmp_path / "sliced.data-00001-of-00003", 100)
    for words in (["show", "--stats"], ["diff", tmp_path / "whole"]):
        assert "00001-of-00003' is damaged" in command(*words, tmp_path / "sliced", status=1).err


def test_memory_does_not_grow_with_a_tensor(tmp_path, command, monkeypatch):
    set_thresholds(monkeypatch, tensor_block_bytes=1 << 16)
    set_thresholds(monkeypatch, copy_chunk_bytes=1 << 20)
    run = tmp_path / "run"
    save(run, {"w": np.ones(6_000_000, np.float64)})
    for words in (
        ["verify", run],
        ["show", run, "--stats"],
        ["diff", run, run],
        ["cp", run, tmp_path / "copy"],
        ["export", run, tmp_path / "w.npz"],
        ["export", run, tmp_path / "w.safetensors"],
    ):
        tracemalloc.start()
        try:
            command(*words)
            assert tracemalloc.get_traced_memory()[1] < 20_000_000, words
        finally:
            tracemalloc.stop()


def test_show_gives_the_tree_and_counts_what_is_not_finite(tmp_path, command):
    weights = np.array([1, 3, np.nan, np.inf, np.nan], np.float32)
    layers = {"10": np.zeros(0), "9": np.array(["a"])}
    save(tmp_path, {"model": {"w": weights, "layers": layers}, "lr": 0.5})
    shown = command("show", tmp_path, "--stats", "--json").json
    assert shown["tensors"]["model/w"] == {
        "dtype": "float32",
        "shape": [5],
        "bytes": 20,
        "statistics": {"min": 1, "max": 3, "mean": 2, "std": 1, "nan": 2, "inf": 1},
    }
    *lines, _, last = command("show", tmp_path).out.splitlines()[4:]
    assert last == "warning  Inf or NaN in 1 tensor: 'model/w'."
    assert [line[:9].rstrip() for line in lines] == [
        *("model/", "  layers/", "    9", "    10", "  w", "", "name  val", "lr    0.5")
    ]


def test_show_describes_records(tmp_path, command):
    path = write_records(tmp_path / "data", compression="gzip")
    shown = command("show", path, "--first", "2", "--json").json
    assert (shown["records"], shown["compression"]) == (20, "gzip")
    assert shown["features"]["label"] == {"type": "int64", "fewest": 1, "most": 1, "records": 20}
    assert [record["label"] for record in shown["first"]] == [[0], [1]]


def test_verify_goes_through_folders_and_names_each_fault(tmp_path, command):
    _, second = train(tmp_path / "a" / "run", [1, 2])
    stock = stock_run(tmp_path / "b", [1, 2])
    records = write_records(tmp_path / "a" / "train.tfrecord")
    shortened = write_records(tmp_path / "a" / "eval")
    (tmp_path / "notes.txt").write_text("These are no records.")
    assert "6 verified, 0 problems" in command("verify", tmp_path).out

    size = records.stat().st_size // 20
    flip(data_of(second), -1)
    flip(records, 5 * size + 20)
    shortened.write_bytes(shortened.read_bytes()[: 12 * size])
    (stock / "ckpt-1.index").unlink()
    out = command("verify", tmp_path, status=1).out
    offset = data_of(second).stat().st_size - 256
    assert f"{data_of(second)}' is damaged: tensor 'w', at offset {offset}," in out
    assert f"{records}' is damaged at record 5, offset {5 * size}:" in out
    assert "was written with 20 records" in out
    assert "ckpt-1' was saved, but its index is missing" in out
    assert "2 verified, 4 problems" in out


@pytest.mark.parametrize("pattern", ["", "f-*"])
def test_verify_misses_a_whole_shard(tmp_path, command, pattern):
    write_records(tmp_path / "f-00000")
    write_records(tmp_path / "f-00001").unlink()
    results = command("verify", tmp_path / pattern, "--json", status=1).json["results"]
    assert {result["path"]: result["status"] for result in results} == {
        str(tmp_path / "f-00000"): "ok",
        str(tmp_path / "f-00001"): "missing",
    }


def test_verify_takes_a_pattern_or_what_a_shell_made_of_it(tmp_path, command):
    stock_run(tmp_path, [1, 2])
    write_records(tmp_path / "train.tfrecord")
    (tmp_path / "notes.txt").write_text("These are no records.")
    for paths in ([tmp_path / "*"], sorted(tmp_path.glob("[!.]*"))):
        results = command("verify", *paths, "--json", status=1).json["results"]
        assert sorted(result["status"] for result in results) == ["ok", "ok", "ok", "unknown"]


def test_diff_tells_each_kind_of_change(tmp_path, command):
    same = {"same": np.array([np.nan, 1.0]), "text": np.array(["a"]), "nan": math.nan}
    big = np.array([2**62, -(2**62)])
    a = {"gone": np.ones(1), "shape": np.ones(2), "type": np.ones(2), "w": np.array([3.0, 4.0])}
    b = {"new": np.ones(1), "shape": np.ones(3), "type": np.ones(2, "f4"), "w": np.array([3, 5.0])}
    save(tmp_path / "a", same | a | {"big": big, "lr": 1})
    save(tmp_path / "b", same | b | {"big": big + np.array([1, 0]), "lr": 2})
    found = command("diff", tmp_path / "a", tmp_path / "b", "--json", status=1).json
    assert {c["name"]: (c["change"], c["elements"], c["largest"]) for c in found["tensors"]} == {
        "big": ("changed", 1, 1),
        "gone": ("removed", None, None),
        "new": ("added", None, None),
        "shape": ("reshaped", None, None),
        "type": ("retyped", 0, 0),
        "w": ("changed", 1, 1),
    }
    assert found["tensors"][-1]["relative"] == pytest.approx(0.2)
    assert found["values"] == [{"name": "lr", "change": "changed", "before": 1, "after": 2}]
    assert found["same"] == 2
    assert (
        "float64 [2] -> float64 [3]"
        in command("diff", tmp_path / "a", tmp_path / "b", status=1).out
    )


def test_the_corpus(corpus, command, tmp_path):
    expected = json.loads((corpus / "expected.json").read_text("utf-8"))
    for number, case in enumerate(expected["checkpoints"]):
        prefix = corpus / case["prefix"]
        for path in (prefix, prefix.parent):
            assert len(command("ls", path, "--json").json["checkpoints"]) == 1
        shown = command("show", prefix, "--stats", "--json").json["tensors"]
        assert {name: (t["dtype"], t["shape"]) for name, t in shown.items()} == {
            name: (t["dtype"], t["shape"]) for name, t in case["tensors"].items()
        }
        assert f"{len(shown):,} tensor" in command("show", prefix.parent).out
        command("cp", prefix, tmp_path / str(number))
        command("diff", prefix, tmp_path / str(number))
    for case in expected["records"]:
        path = corpus / case["path"]
        assert list(command("ls", path.parent, "--json").json["record_files"]) == [path.name]
        shown = command("show", path, "--json").json
        assert shown["records"] == case["count"]
        assert bool(shown["features"]) == ("example" in case["kind"]), path
        assert "record 0:" in command("show", path.parent).out
    for case in expected["state"]:
        for name in ("ls", "show", "verify"):
            outcome = command(name, corpus / case["path"], status=1)
            assert "index is missing" in outcome.out + outcome.err
    results = command("verify", corpus / "checkpoints", corpus / "records", "--json").json[
        "results"
    ]
    assert len(results) == len(expected["checkpoints"]) + len(expected["records"])


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_diff_measures_a_change_among_blocks_that_are_equal(tmp_path, command, dtype):
    first = np.ones(3_000_000, dtype)
    first[5], first[-2] = np.nan, 0.0
    second = first.copy()
    second[-1], second[-2] = 4, -0.0
    for name, values in (("a", first), ("b", second)):
        with surefoot.Run(tmp_path / name) as run:
            run.save(1, {"changed": values, "same": first})
    found = command("diff", tmp_path / "a", tmp_path / "b", "--json", status=1).json
    [change] = found["tensors"]
    assert (change["name"], change["elements"], change["largest"]) == ("changed", 1, 3)
    assert change["relative"] == pytest.approx(3 / np.sqrt(len(first) - 2))
    assert [(each["first"], each["second"]) for each in found["nan"]] == [(1, 1), (1, 1)]
