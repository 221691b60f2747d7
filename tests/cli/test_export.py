"""`export`'s options, and how its folder appears. `test_publishing.py` loads what it writes."""

import errno
import json
import os
import sys

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support.commands import contents, stock_run
from support.runs import child, data_of, flip, state_at, train

import surefoot

pytestmark = pytest.mark.portable

ONE = np.ones(2, np.float32)


def saved(folder, state):
    with surefoot.Run(folder / "run") as run:
        run.save(1, state)
    return folder / "run"


def weights(folder):
    return load_file(str(folder / "model.safetensors"))


@pytest.mark.parametrize(
    ("state", "names"),
    [
        ({"model": {"fc.w": ONE}, "ema": {"fc.w": ONE}, "rng": ONE}, ["fc.w"]),
        ({"module": {"module.a.module.w": ONE}}, ["a.module.w"]),
        ({"model": {"state_dict": {"w": ONE}}, "optimizer": [ONE]}, ["w"]),
        ({"model": {"body": {"w": ONE}}}, ["body.w"]),
        ({"fc.w": {"data": ONE}, "fc.b": ONE}, ["fc.b", "fc.w.data"]),
        ({"gpt": {"w": ONE}, "step": 3}, ["w"]),
        ({"model.w": ONE, "head.w": ONE, "optimizer": [ONE]}, ["head.w", "model.w"]),
    ],
)
def test_the_model_is_found(tmp_path, command, state, names):
    command("export", saved(tmp_path, state), tmp_path / "out")
    assert sorted(weights(tmp_path / "out")) == names


@pytest.mark.parametrize("tops", [("model", "state_dict"), ("critic", "generator")])
def test_several_models_are_listed(tmp_path, command, tops):
    source, out = (
        saved(tmp_path, {top: {"w": ONE * n} for n, top in enumerate(tops)}),
        tmp_path / "o",
    )
    assert (
        "--only with one of '{}', '{}'".format(*tops)
        in command("export", source, out, status=1).err
    )
    command("export", source, out, "--only", tops[1])
    np.testing.assert_equal(weights(out), {"w": ONE})
    command("export", source, tmp_path / "all", "--only", "/")
    assert sorted(weights(tmp_path / "all")) == [f"{top}.w" for top in tops]


@pytest.mark.parametrize(
    ("renames", "result"),
    [
        (["model.="], ["h.1.gamma", "model.h.10.gamma", "x.model.w"]),
        (["h.1=a", "gamma=\\1"], ["model.a.\\1", "model.model.h.10.\\1", "x.model.w"]),
        (["=n."], ["n.model.h.1.gamma", "n.model.model.h.10.gamma", "n.x.model.w"]),
        (["odel.="], "has 'odel.' to rename"),
        (["model.h.1.gamma=x.model.w"], "would both be named 'x.model.w'"),
        (["x.model.w="], "which no tensor can be"),
    ],
)
def test_renaming(tmp_path, command, renames, result):
    names = "model.h.1.gamma", "model.model.h.10.gamma", "x.model.w"
    source, flags = saved(tmp_path, dict.fromkeys(names, ONE)), [f"--rename={r}" for r in renames]
    for out in (tmp_path / "out", tmp_path / "model.safetensors"):
        err = command("export", source, out, *flags, status=isinstance(result, str)).err
        if isinstance(result, str):
            assert result in err and not out.exists()
        else:
            assert sorted(weights(out.parent if out.suffix else out)) == result


def test_dropping_a_wrapper_loses_no_tensor(tmp_path, command):
    source = saved(tmp_path, {"module.w": ONE, "w": 2 * ONE})
    assert "both be named 'w'" in command("export", source, tmp_path / "out", status=1).err


@pytest.mark.parametrize(
    "words",
    [
        "out --dtype int8",
        "out --max-shard-size 0",
        "out --max-shard-size big",
        "out --rename net",
        "out --average 0",
        "out.gguf",
        "out.npz --config base",
    ],
)
def test_wrong_usage(tmp_path, command, words):
    out, *flags = words.split()
    command("export", tmp_path, tmp_path / out, *flags, status=2)


@pytest.mark.parametrize(("size", "count"), [("2048", 2), ("2KB", 4), ("2KiB", 2), ("1", 4)])
def test_shards_are_as_full_as_their_size_allows(tmp_path, command, size, count):
    source = saved(tmp_path, {name: np.full(256, ord(name), "f4") for name in "abcd"})
    command("export", source, tmp_path / "out", "--max-shard-size", size)
    assert len(list(tmp_path.glob(f"out/model-*-of-{count:05d}.safetensors"))) == count
    index = tmp_path / "out/model.safetensors.index.json"
    np.testing.assert_equal(dict(surefoot.load(index)), surefoot.load(source))


def test_config_takes_only_a_models_files(tmp_path, command):
    source, out, base = saved(tmp_path, {"w": ONE}), tmp_path / "out", tmp_path / "base"
    (source / "config.json").write_text('{"token": "secret"}')
    command("export", source, tmp_path / "bare")
    assert os.listdir(tmp_path / "bare") == ["model.safetensors"]
    assert "no 'config.json'" in command("export", source, out, "--config", base, status=1).err
    (base / "additional_chat_templates").mkdir(parents=True)
    wanted = ["config.json", "merges.txt", "additional_chat_templates/tools.jinja"]
    for name in [*wanted, "training_args.bin", "model.safetensors", "secrets.json"]:
        (base / name).write_text("{")
    assert (
        "config.json' is damaged" in command("export", source, out, "--config", base, status=1).err
    )
    settings = {"text_config": {"dtype": "float32"}, "vocabulary_map": {"dtype": 7}}
    (base / "config.json").write_text(json.dumps(settings))
    command("export", source, out, "--config", base / "config.json", "--dtype", "float16")
    assert {name for name, data in contents(out).items() if data} == {*wanted, "model.safetensors"}
    half = {"dtype": "float16", "torch_dtype": "float16", "text_config": {"dtype": "float16"}}
    assert json.loads((out / "config.json").read_text()) == settings | half


@pytest.mark.parametrize(
    ("settings", "is_left_out"),
    [
        ({"transformers_version": "4.50.0"}, True),
        ({"transformers_version": "4.50.0", "tie_word_embeddings": False}, False),
        ({}, False),
    ],
)
def test_a_head_is_left_out_only_if_the_config_ties_it(tmp_path, command, settings, is_left_out):
    source = saved(tmp_path, {"embeddings.weight": ONE, "lm_head.weight": ONE})
    (source / "config.json").write_text(json.dumps({"model_type": "llama", **settings}))
    command("export", source, tmp_path / "out")
    assert ("lm_head.weight" not in weights(tmp_path / "out")) == is_left_out


@pytest.mark.parametrize(
    ("value", "dtype"), [(65_520, "float16"), (-3.4e38, "bfloat16"), (1e39, "float32")]
)
def test_a_cast_that_overflows_is_refused(tmp_path, command, value, dtype):
    source = saved(tmp_path, {"w": np.array([np.inf, 1, value], np.float64)})
    for out in (tmp_path / "out", tmp_path / "out.npz"):
        err = command("export", source, out, "--dtype", dtype, status=1).err
        assert f"{value:.6g}, which overflows {dtype}" in err
    assert os.listdir(tmp_path) == ["run"]


@pytest.mark.parametrize(
    "state",
    [
        {"fc.weight": np.ones((2, 2), np.int8), "fc.scale": ONE},
        {"fc.qweight": np.ones((2, 2), np.int32), "fc.scales": ONE},
        {"fc.weight": ONE, "fc.weight.quant_state.bitsandbytes__nf4": np.ones(9, np.uint8)},
        {"fc.weight": ONE.astype(ml_dtypes.float8_e4m3fn)},
    ],
)
def test_quantized_weights_are_only_copied(tmp_path, command, state):
    with surefoot.Run(source := tmp_path / "run") as run:
        for step in (1, 2):
            run.save(step, state)
    for flag in ("--dtype=float16", "--average=2"):
        assert "are quantized" in command("export", source, tmp_path / "out", flag, status=1).err
    command("export", source, tmp_path / "out")
    command("diff", source, tmp_path / "out/model.safetensors")


def mean_of(command, source, count, status=0):
    out = source.parent / f"{len(os.listdir(source.parent))}.npz"
    outcome = command("export", source, out, "--average", count, status=status)
    if status:
        assert not out.exists()
        return outcome.err
    with np.load(out) as archive:
        return archive["w"][0]


def test_floats_are_summed_in_higher_precision_and_the_rest_is_the_newests(tmp_path, command):
    with surefoot.Run(tmp_path / "run") as run:
        for step, value in enumerate([5, 1, 2**24, 1]):
            state = {"w": np.float32([value]), "half": np.float16([60_000])}
            run.save(step, state | {"seen": np.array([step])})
    command("export", tmp_path / "run", tmp_path / "model.safetensors", "--average", 3)
    mean = weights(tmp_path)
    np.testing.assert_equal(mean, {"w": [(2**24 + 2) / 3], "half": [60_000], "seen": [3]})
    assert [mean[name].dtype for name in ("w", "half")] == [np.float32, np.float16]


def test_an_average_stays_within_one_history(tmp_path, command):
    train(run := tmp_path / "run", [1, 2], keep=None)
    first, second, *_ = train(run, [10, 20, 30, 40], resume=False, keep=None)
    assert "only 4 checkpoints" in mean_of(command, run, 5, status=1)
    with surefoot.Run(run, keep=None) as again:
        again.resume(state_at(0), second.path)
        for step in (25, 35):
            again.save(step, state_at(step))
    assert mean_of(command, run, 4) == (10 + 20 + 25 + 35) / 4
    assert mean_of(command, data_of(second), 2) == 15
    assert "only 1 checkpoint" in mean_of(command, data_of(first), 2, status=1)


@pytest.mark.parametrize(("broken", "mean"), [(2, 5), (3, 3)])
def test_an_average_goes_loudly_past_damage(tmp_path, command, caplog, broken, mean):
    data = data_of(train(tmp_path / "run", [1, 2, 4, 8], keep=None)[broken])
    flip(data, -1)
    assert mean_of(command, tmp_path / "run", 2) == mean
    assert data.name in caplog.text
    assert "checksum" in mean_of(command, data, 2, status=1)


def test_an_average_of_other_libraries_files_takes_one_series(tmp_path, command):
    (run := tmp_path / "run").mkdir()
    for name in ("seed=1-loss=0.5-step=2", "seed=1-loss=0.25-step=10", "seed=2-loss=0.1-step=4"):
        save_file({"w": ONE * int(name.rpartition("=")[2])}, str(run / f"{name}.safetensors"))
    assert mean_of(command, run, 2) == 6
    save_file({"w": ONE}, str(run / "seed=1-loss=0.7-step=2.safetensors"))
    assert "two runs" in mean_of(command, run, 2, status=1)
    assert mean_of(command, stock_run(tmp_path / "stock", [1, 2, 6]), 2) == 4


@pytest.mark.parametrize(
    ("earlier", "words"),
    [({"w": ONE[:1]}, "differ in"), ({"v": ONE}, "differ in"), ({"w": ONE * np.nan}, "diverged")],
)
def test_an_average_of_unlike_checkpoints_is_refused(tmp_path, command, earlier, words):
    with surefoot.Run(tmp_path / "run") as run:
        run.save(1, earlier)
        run.save(2, {"w": ONE})
    assert words in mean_of(command, tmp_path / "run", 2, status=1)


def test_an_empty_folder_is_filled_and_any_other_left_alone(tmp_path, command, monkeypatch):
    source = saved(tmp_path, {"w": ONE})
    (out := tmp_path / "out").mkdir()
    monkeypatch.chdir(out)
    command("export", source, ".")
    assert os.listdir() == ["model.safetensors"]
    (tmp_path / "file").write_text("mine")
    before = contents(tmp_path)
    for taken in (out, tmp_path / "file"):
        assert "is left alone" in command("export", source, taken, status=1).err
    assert contents(tmp_path) == before


@pytest.mark.skipif(sys.platform != "linux", reason="The mount is FUSE")
def test_a_mount_that_cannot_rename_gets_the_folder_too(tmp_path, command, drive):
    drive.set(fail=errno.ENOTSUP, only=["rename"])
    command("export", saved(tmp_path, {"w": ONE}), drive.path / "out")
    assert drive.struck() and os.listdir(drive.path) == ["out"]
    np.testing.assert_equal(weights(drive.path / "out"), {"w": ONE})


# It waits in the middle of writing, as it makes the second shard.
PAUSING = """
import runpy, sys

def pause(event, arguments, done=[]):
    if event == "open" and "-00002-of-" in str(arguments[0]) and not done:
        done.append(print("ready", flush=True))
        sys.stdin.read()

sys.addaudithook(pause)
sys.stderr = sys.stdout
runpy.run_module("surefoot", run_name="__main__")
"""


@pytest.mark.skipif(sys.platform == "win32", reason="No audit hook sees its files being opened")
@pytest.mark.parametrize("exists", [False, True])
def test_an_export_that_is_killed_or_overtaken_leaves_no_part(tmp_path, command, exists):
    source, out = saved(tmp_path, {"a": ONE, "b": 2 * ONE}), tmp_path / "out"
    if exists:
        out.mkdir()
    words = "export", source, out, "--max-shard-size=1"
    with child(PAUSING, *words) as killed:
        killed.kill()
    assert not list(out.glob("model*")) and len(list(tmp_path.rglob("model-00001-*"))) == 1
    with child(PAUSING, *words) as overtaken:
        command("export", source, out)
        assert len(list(tmp_path.rglob("model-00001-*"))) == 1  # The dead one's stage has gone.
        assert b"is left alone" in overtaken.communicate()[0]
    assert (sorted(os.listdir(tmp_path)), os.listdir(out)) == (
        ["out", "run"],
        ["model.safetensors"],
    )
