"""The commands on other libraries' checkpoints."""

import argparse
import json
import os
import pickle
import shutil
import zipfile

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from support import failpoints, libraries
from support.buckets import no_real_cloud, s3, servers  # noqa: F401
from support.commands import contents
from support.runs import flip, steps_in, train
from support.thresholds import set_thresholds

import surefoot


@pytest.fixture(autouse=True)
def no_holders(monkeypatch):
    failpoints.replace("find holders", lambda paths: {}, monkeypatch)  # Asking is slow.


def save(path, value=None, **extra):
    path.parent.mkdir(parents=True, exist_ok=True)
    tensors = {"w": torch.arange(10_000.0)}
    if path.suffix == ".safetensors":
        safetensors.torch.save_file(value or tensors, path)
    elif path.suffix == ".npz":
        np.savez(path, w=tensors["w"].numpy())
    else:
        torch.save({**tensors, **extra} if value is None else value, path)
    return path


def trainer_run(folder):
    """It was killed partway through its last save."""
    for step in (500, 1000, 1500):
        saved = folder / f"checkpoint-{step}"
        save(saved / "model.safetensors", {"w": torch.full([2], step)})
        if step < 1500:
            torch.save({"state": {}, "param_groups": []}, saved / "optimizer.pt")
            (saved / "trainer_state.json").write_text(json.dumps({"global_step": step}))
    return folder


def lightning_save(folder, version, step):
    path = folder / f"lightning_logs/version_{version}/checkpoints/epoch=0-step={step}.ckpt"
    state = {"state_dict": {"w": torch.arange(10_000.0)}, "pytorch-lightning_version": "2.5.0"}
    save(path, {**state, "epoch": 0, "global_step": step, "optimizer_states": []})
    os.utime(path, (1e9 + step, 1e9 + step))
    return path


def build(seed):
    torch.manual_seed(seed)
    layers = torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 3)
    layers[2].weight = layers[0].weight
    layers[1].register_buffer("cache", torch.ones(2), persistent=False)
    return torch.nn.Sequential(*layers).bfloat16()


def test_public_files_verify_and_show(corpus, command):
    for entry in json.loads((corpus / "others.json").read_text()):
        command("verify", corpus / entry["file"])
        shown = command("show", corpus / entry["file"], "--json").json
        assert shown["format"]
        assert bool(shown["tensors"]) >= ("tensors" in entry), entry["file"]


@pytest.mark.parametrize(
    ("name", "damage"),
    [("x.pt", "cut"), ("x.pt", "flip"), ("x.npz", "flip"), ("x.safetensors", "cut")],
)
@pytest.mark.parametrize("steps", [[], [1]], ids=["alone", "beside ours"])
def test_no_false_all_clear(tmp_path, command, name, damage, steps):
    if steps:
        train(tmp_path, steps)
    path = save(tmp_path / name)
    command("verify", tmp_path)
    command("doctor", tmp_path)
    flip(path, 20_000) if damage == "flip" else os.truncate(path, 20_000)
    for verb in ("verify", "doctor"):
        assert name in command(verb, tmp_path, status=1).out
    assert "damaged" in command("verify", path, status=1).out


def test_a_report_says_what_was_proved_and_what_was_passed_over(tmp_path, command):
    save(tmp_path / "a.pt")
    weak = save(tmp_path / "b.safetensors")
    (tmp_path / "scaler.joblib").write_bytes(pickle.dumps([1]))
    (tmp_path / "notes.txt").write_text("lr 0.1")
    save(tmp_path / ".old/c.pt")
    assert "verified" not in command("verify", weak).out
    out = command("verify", tmp_path).out
    assert f"complete    {weak}" in out
    assert out.endswith("1 verified; 1 complete, not checksummed; 0 problems.\n")
    report = command("verify", tmp_path, "--json").json
    assert {(each["status"], each["checksummed"]) for each in report["results"]} == {
        ("ok", True),
        ("ok", False),
    }
    notable, hidden = str(tmp_path / "scaler.joblib"), str(tmp_path / ".old")
    assert report["unchecked"] == {"files": 2, "notable": [notable], "folders": [hidden]}
    for verb in ("verify", "doctor"):
        assert f"Not checked: 2 other files, including '{notable}'" in command(verb, tmp_path).out


def test_a_run_of_ours_has_nothing_unchecked(tmp_path, command):
    train(tmp_path, [1])
    assert "Not checked" not in command("verify", tmp_path).out + command("doctor", tmp_path).out


def test_a_git_lfs_pointer_is_named_with_its_remedy(tmp_path, command):
    (tmp_path / "best.pth").write_text("version https://git-lfs.github.com/spec/v1\nsize 999\n")
    for verb in ("verify", "doctor", "ls", "show"):
        for path in (tmp_path, tmp_path / "best.pth"):
            assert "git lfs pull" in "".join(command(verb, path, status=1)[1:])


def test_a_trainer_folder_is_one_checkpoint(tmp_path, command):
    run = trainer_run(tmp_path / "run")
    rows = command("ls", run, "--json", status=1).json["checkpoints"]
    assert [(row["step"], row["kept"]) for row in rows] == [
        (500, []),
        (1000, ["latest"]),
        (1500, ["damaged"]),
    ]
    report = command("verify", tmp_path, run / "checkpoint-500", "--json", status=1).json
    assert [each["path"] for each in report["results"]] == [row["path"] for row in rows]
    assert report["unchecked"]["files"] == 0
    assert command("show", run, "--json").json["step"] == 1000
    assert command("ls", run / "checkpoint-500", "--json").json["checkpoints"][0]["step"] == 500
    changes = command("diff", run / "checkpoint-500", run, "--json", status=1).json
    assert [(each["name"], each["largest"]) for each in changes["tensors"]] == [("model/w", 500)]
    command("export", run, tmp_path / "w.safetensors", "--only", "model")
    assert safetensors.numpy.load_file(tmp_path / "w.safetensors")["w"][0] == 1000


def test_doctor_says_how_a_trainer_goes_on(tmp_path, command):
    run = trainer_run(tmp_path / "run[1]")
    (run / "checkpoint").mkdir()
    before = contents(tmp_path)
    for path in (run, tmp_path):
        out = command("doctor", path, status=1).out
        assert "checkpoint-1500" in out
        assert f"resume_from_checkpoint={str(run / 'checkpoint-1000')!r}" in out
        assert "complete, not checksummed" in out
        assert not any(word in out for word in ("TensorFlow", "prune", "--model_dir"))
    assert f"`surefoot repair` on '{run}'" in out  # for the one that was cut off
    assert contents(tmp_path) == before


def test_doctor_finds_lightnings_newest_from_any_level(tmp_path, command):
    *_, good, flipped, cut = (
        lightning_save(tmp_path, version, step)
        for version, step in [(0, 50), (1, 100), (1, 200), (1, 300), (1, 400)]
    )
    flip(flipped, 20_000)
    os.truncate(cut, 20_000)
    for path in good.parents[:4]:
        found = command("doctor", path, "--json", status=1).json
        assert found["newest"][0]["path"] == str(good)
        assert f"ckpt_path={str(good)!r}" in found["newest"][0]["resume"]
        damage = [each["message"] for each in found["findings"] if each["topic"] == "damage"]
        assert len(damage) == 2
        assert cut.name in damage[0]
        assert flipped.name in damage[1]
        assert found["headers_only"] == (path != good.parent)


def test_doctor_says_when_none_is_whole_or_it_stopped_early(tmp_path, command, monkeypatch):
    os.truncate(lightning_save(tmp_path, 0, 1), 100)
    assert "No checkpoint in" in command("doctor", tmp_path, status=1).out
    broken = trainer_run(tmp_path / "lightning_logs/version_0/run") / "checkpoint-1500"
    assert "start over" not in command("doctor", broken, status=1).out
    set_thresholds(monkeypatch, folders_searched_by_doctor=2)
    assert "Only the 2 nearest folders" in command("doctor", tmp_path).out


def test_doctor_takes_a_last_file_only_if_it_is_later_and_whole(tmp_path, command):
    def newest(status=0):
        return command("doctor", tmp_path, "--json", status=status).json["newest"][0]["path"]

    numbered, last, best = (save(tmp_path / f"{name}.pt") for name in ("epoch-3", "last", "best"))
    for time, path in enumerate([last, numbered, best]):
        os.utime(path, (time, time))
    assert newest() == str(numbered)
    last.touch()
    assert newest() == str(last)
    flip(last, 20_000)
    assert newest(status=1) == str(numbered)


def test_a_data_set_does_not_keep_doctor_from_the_run(tmp_path, command, monkeypatch):
    set_thresholds(monkeypatch, folders_searched_by_doctor=8)
    set_thresholds(monkeypatch, names_searched_by_doctor=2)
    (tmp_path / "data" / "/".join("abcdefghij")).mkdir(parents=True)
    for number in range(3):
        np.save(tmp_path / f"data/{number}.npy", np.ones(2))
    path = lightning_save(tmp_path, 0, 1)
    found = command("doctor", tmp_path, "--json").json
    assert [each["path"] for each in found["newest"]] == [str(path)]
    assert (found["others"], found["unchecked"]["files"]) == (1, 3)


def test_repair_and_prune_leave_them_alone_and_say_so(tmp_path, command):
    path = lightning_save(tmp_path, 0, 1)
    os.truncate(lightning_save(tmp_path, 0, 2), 100)
    before = contents(tmp_path)
    for folder in (tmp_path, path.parent):
        assert "never changes" in command("repair", folder, status=1).err
        assert "never changes" in command("prune", folder, "--last=1", "--yes").out
    for verb in ("repair", "prune"):
        assert "never changes" in command(verb, path, status=1).err
    assert contents(tmp_path) == before


def test_an_export_beside_a_run_is_neither_its_newest_nor_pruned(tmp_path, command):
    train(tmp_path, [1, 2])
    final = save(tmp_path / "final-9000.pt")
    command("prune", tmp_path, "--last=1", "--yes")
    assert steps_in(tmp_path) == [2]
    listing = command("ls", tmp_path, "--json").json
    assert [row["step"] for row in listing["checkpoints"]] == [2]
    assert [row["path"] for row in listing["others"]] == [str(final)]
    assert command("show", tmp_path, "--json").json["step"] == 2
    assert command("doctor", tmp_path, "--json").json["newest"] == []


def test_show_reads_headers_only_and_names_objects_by_type(tmp_path, command, monkeypatch):
    weights = torch.zeros(2_000_000)
    weights[5] = torch.nan
    path = save(tmp_path / "x.pt", {"w": weights, "args": argparse.Namespace(lr=0.25)})
    sizes = []
    failpoints.before("store: read", lambda name, at, into: sizes.append(len(into)), monkeypatch)
    shown = command("show", path, "--json").json
    assert 0 < sum(sizes) < 1_000_000
    assert shown["values"] == {"args": "<argparse.Namespace>", "args/lr": 0.25}
    assert (shown["step"], shown["nan"]) == (None, [])
    assert "NaN in 1 tensor: 'w'" in command("show", path, "--stats").out


def test_show_of_a_folder_with_logs_gives_its_checkpoint(tmp_path, command):
    save(tmp_path / "model-7.pt")
    (tmp_path / "events.out.tfevents.1").touch()
    assert command("show", tmp_path, "--json").json["step"] == 7


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_format_that_is_only_checked_says_so(tmp_path, command):
    torch.jit.trace(torch.nn.Linear(2, 2), torch.ones(2)).save(path := str(tmp_path / "x.pt"))
    out = command("show", path, "--stats").out
    assert "TorchScript" in out
    assert "torch.jit.load" in out
    assert "0 tensors" not in out
    assert "does not load" in command("diff", path, path, status=1).err
    assert "does not load" in command("export", path, tmp_path / "x.npz", status=1).err


def test_diff_names_nan_wherever_it_is(tmp_path, command):
    nan = torch.tensor([torch.nan, 1.0])
    first = save(tmp_path / "a.pt", {"both": nan.bfloat16(), "new": torch.ones(2)})
    second = save(tmp_path / "b.pt", {"both": nan.bfloat16(), "new": nan, "added": nan * torch.nan})
    assert command("diff", first, second, "--json", status=1).json["nan"] == [
        {"name": "added", "first": 0, "second": 2},
        {"name": "both", "first": 1, "second": 1},
        {"name": "new", "first": 0, "second": 1},
    ]
    assert "NaN in 1 tensor of B: 'both'" in command("diff", first, first).out


LAYOUTS = {
    "state_dict": (lambda model: model.state_dict(), None),
    "whole module": (lambda model: model, None),
    "nested": (lambda model: {"model": model.state_dict(), "t": torch.ones(1), "n": 3}, "model"),
    "nested module": (lambda model: {"model": model, "epoch": 3}, "model"),
    "wrapped": (lambda model: torch.nn.DataParallel(model).state_dict(), "module"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_export_loads_into_its_model_and_equals_its_source(tmp_path, command, layout):
    (wrap, only), model, fresh = LAYOUTS[layout], build(1), build(2)
    source, output = save(tmp_path / "x.pt", wrap(model)), tmp_path / "x.safetensors"
    command("export", source, output, *(["--only", only] if only else []))
    fresh.load_state_dict(safetensors.torch.load_file(output))
    torch.testing.assert_close(fresh.state_dict(), model.state_dict(), rtol=0, atol=0)
    for pair in [(source, output), (output, source)]:
        # A pickled module has attributes too, which its export lacks.
        found = command("diff", *pair, "--json", status=int(" module" in layout)).json
        assert (found["tensors"], found["same"]) == ([], len(model.state_dict()))
        assert bool(found["notes"]) == bool(only)


def test_export_runs_nothing_and_says_what_it_left_out(tmp_path, command):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    state = {"model": {"w": torch.ones(2)}, "ema": torch.ones(1), "epoch": 3, "x": MakesAFolder()}
    source = save(tmp_path / "x.pt", state)
    assert "pass --only model" in command("export", source, tmp_path / "all.safetensors").out
    out = command("export", source, tmp_path / "w.safetensors", "--only", "model").out
    assert all(word in out for word in ("'ema'", "'epoch'", "mkdir"))
    assert not (tmp_path / "ran").exists()


def test_export_of_a_damaged_file_writes_nothing(tmp_path, command):
    flip(source := save(tmp_path / "x.pt"), 20_000)
    assert "damaged" in command("export", source, tmp_path / "x.safetensors", status=1).err
    assert os.listdir(tmp_path) == ["x.pt"]


def test_cp_copies_one_file_and_never_replaces_another(tmp_path, command):
    source, target = save(tmp_path / "run/x.pt"), tmp_path / "copy"
    save(tmp_path / "run/y.pt")
    for count in ("1 file", "0 files"):
        out = command("cp", source, target).out
        assert f"Copied {count}" in out
        assert "1 verified" in out
    assert contents(target) == (first := {"x.pt": source.read_bytes()})
    flip(source, 20_000)
    assert "other contents" in command("cp", source, target, status=1).err
    assert contents(target) == first
    assert "damaged" in command("cp", source, tmp_path / "wreck", status=1).out
    assert contents(tmp_path / "wreck") == {"x.pt": source.read_bytes()}


def test_cp_copies_damaged_ones_too_and_says_so(tmp_path, command):
    run, target = trainer_run(tmp_path / "run"), tmp_path / "copy"
    flip(save(run / "best.pt"), 20_000)
    os.truncate(save(target / "unrelated.pt"), 10)
    out = command("cp", run, target).out
    assert contents(target).items() > contents(run).items()
    assert "2 complete, not checksummed; 2 problems" in out
    assert all(name in out for name in ("best.pt", "checkpoint-1500"))
    one = command("cp", run / "checkpoint-500", tmp_path / "kept", "--json").json
    assert [(each["format"], each["status"]) for each in one["others"]] == [("Trainer", "ok")]
    assert contents(tmp_path / "kept") == contents(run / "checkpoint-500")


def test_text_from_a_file_stays_text(tmp_path, command):
    odd = "[red]\x1b[2J\x9b\n"
    state = {odd: torch.tensor([torch.nan]), f"{odd}2": odd, "o": argparse.Namespace(), "step": 1}
    plain = save(tmp_path / "plain.pt", state)
    path = tmp_path / "run" / f"{odd}.pt"
    path.parent.mkdir()
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"Namespace", b"[red]\x1b[2J"))
    for arguments in [
        *((verb, path.parent) for verb in ("ls", "verify", "doctor")),
        ("show", path, "--stats"),
        ("diff", path, path),
        ("export", path, tmp_path / "x.safetensors"),
    ]:
        text = "".join(command(*arguments)[1:])
        assert text.replace("\n", "").isprintable()
        assert r"[red]\x1b[2J" in text


def test_long_reports_stay_readable(tmp_path, command):
    np.save(tmp_path / "0.npy", np.ones(100))
    for number in range(1, 200):
        shutil.copy(tmp_path / "0.npy", tmp_path / f"{number}.npy")
    os.truncate(tmp_path / "7.npy", 200)
    for verb in ("ls", "verify", "doctor"):
        out = command(verb, tmp_path, status=1).out
        assert len(out.splitlines()) < 45
        assert "/7.npy" in out
    for verb in ("ls", "verify"):
        assert len(command(verb, tmp_path, "--all", status=1).out.splitlines()) > 200
    history = [{"loss": float(step)} for step in range(1000)]
    path = save(tmp_path / "x.pt", log=history, epoch=3, name="n" * 100_000, z={"a": {"lr": 1}})
    out = command("show", path).out
    assert len(out) < 5000
    assert all(name in out for name in ("epoch", "z/a/lr"))
    assert "999" in command("show", path, "--all").out
    assert len(command("diff", path, save(tmp_path / "y.pt"), status=1).out.splitlines()) < 50


def test_every_command_on_a_bucket(s3, tmp_path, command):  # noqa: F811
    run = trainer_run(tmp_path / "run")
    assert len(command("cp", run, s3.url, "--json").json["others"]) == 3
    assert len(command("ls", s3.url, "--json", status=1).json["checkpoints"]) == 3
    assert "2 complete, not checksummed; 1 problem" in command("verify", s3.url, status=1).out
    assert f"{s3.url}/checkpoint-1000')" in command("doctor", s3.url, status=1).out
    assert command("show", s3.url, "--stats", "--json").json["step"] == 1000
    command("diff", s3.url, run / "checkpoint-1000")
    command("export", s3.url, f"{s3.url}/w.safetensors", "--only", "model")
    command("cp", f"{s3.url}/w.safetensors", tmp_path / "back")
    assert safetensors.numpy.load_file(tmp_path / "back/w.safetensors")["w"][0] == 1000


def test_an_unknown_format_is_neither_damaged_nor_absent_nor_passed_over(tmp_path, command):
    (tmp_path / "model.gguf").write_bytes(b"GGUF" + bytes(range(256)))
    listed = command("ls", tmp_path).out
    assert "model.gguf" in listed and "no checkpoints" not in listed
    save(tmp_path / "step-1.pt")
    whole = (tmp_path / "step-1.pt").read_bytes()
    for data, status in (
        (b"\n\x10MindSpore" + bytes(range(256)), "unknown"),
        (b"?" * 200 + whole[200:], "damaged"),
        (bytes(512) + whole[512:-50], "damaged"),
    ):
        (tmp_path / "step-2.ckpt").write_bytes(data)
        for path in (tmp_path, tmp_path / "step-2.ckpt"):
            report = command("verify", path, "--json", status=1).json
            assert report["results"][-1]["status"] == status
        if status == "unknown":
            with pytest.raises(surefoot.SurefootError, match="any kind that Surefoot knows"):
                surefoot.load(tmp_path)
        else:
            assert surefoot.load(tmp_path)


def test_ls_shows_the_metrics_that_trainer_and_lightning_recorded(tmp_path, command):
    def metrics(folder):
        rows = command("ls", folder, "--json").json["checkpoints"]
        return {row["name"]: row["metrics"] for row in rows}

    run = libraries.made_by(libraries.trainer_run, tmp_path / "trainer")
    path = run / "checkpoint-4/trainer_state.json"
    history = [
        {"step": 2, "eval_f1": 0.1},
        {"step": 3, "loss": 2.5, "epoch": 1},
        {"step": 4, "eval_loss": 3.5, "eval_runtime": 9},
    ]
    path.write_text(json.dumps(json.loads(path.read_text()) | {"log_history": history}))
    assert metrics(run)["checkpoint-4"] == {"loss": 2.5, "eval_loss": 3.5}
    assert "eval_loss" in command("ls", run).out

    score = torch.tensor(0.25)
    kept = {
        "monitor": "val_loss",
        "current_score": score,
        "best_k_models": {"/a/step=2.ckpt": score},
    }
    for name, step in (("step=2.ckpt", 2), ("last.ckpt", 4)):
        saved = {"pytorch-lightning_version": "2", "global_step": step, "callbacks": {"M": kept}}
        torch.save(saved, tmp_path / name)
    found = metrics(tmp_path)
    assert found["step=2.ckpt"] == {"val_loss": 0.25} and not found["last.ckpt"]
