"""The folders of Trainer, PEFT, Accelerate and `save_pretrained`, from real runs and by hand."""

import contextlib
import errno
import json
import os
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from support import libraries
from support.clock import set_waits
from support.compatibility import zip_exactly
from support.libraries import assert_cuts_are_caught, checked, made_by, problem
from support.runs import steps_in, train

import surefoot
from surefoot.storage import local

TRAINER_RUNS = [libraries.trainer_run, libraries.peft_run, libraries.model_only_run]


def assert_same(loaded, expected):
    if isinstance(expected, (torch.Tensor, np.ndarray)):
        np.testing.assert_array_equal(loaded, np.asarray(expected), strict=True)
    elif isinstance(expected, dict):
        assert loaded.keys() == expected.keys()
        for key, value in expected.items():
            assert_same(loaded[key], value)
    elif isinstance(expected, (list, tuple)):
        for pair in zip_exactly(loaded, expected):
            assert_same(*pair)
    else:
        assert loaded == expected


def read_by_its_library(path):
    if path.suffix == ".json":
        return json.loads(path.read_text())
    if path.suffix == ".safetensors":
        return safetensors.torch.load_file(path)
    return torch.load(path, weights_only=False)


@contextlib.contextmanager
def without(path):
    data = path.read_bytes()
    path.unlink()
    yield
    path.write_bytes(data)


@pytest.fixture
def checkpoint(tmp_path):
    return made_by(libraries.trainer_run, tmp_path / "out") / "checkpoint-4"


@pytest.mark.parametrize("maker", TRAINER_RUNS)
def test_a_trainer_run_is_listed_verified_and_loaded(tmp_path, maker):
    folder = made_by(maker, tmp_path / "out")
    entries = checked(folder)
    assert list(entries) == ["out", "checkpoint-2", "checkpoint-4"] and not problem(folder)
    assert steps_in(folder) == [2, 4] and steps_in(folder / "checkpoint-2") == [2]
    last, paths = entries["checkpoint-4"], sorted((folder / "checkpoint-4").iterdir())
    assert sorted(last.reference.files) == [f"checkpoint-4/{path.name}" for path in paths]
    assert last.summary[:4] == ("Trainer", False, 4, "trainer.train(resume_from_checkpoint={})")
    loaded = surefoot.load(folder)
    assert loaded.pop("training_args")["max_steps"] == 4
    skipped = ("training_args.bin", "tokenizer.json", "chat_template.jinja", "README.md")
    expected = {
        path.stem.replace("adapter_model", "model"): read_by_its_library(path)
        for path in paths
        if path.name not in skipped
    }
    assert_same(loaded, expected)


@pytest.mark.parametrize("name", ["out", "run-7"])
def test_the_output_folder_is_a_model_with_no_step_and_no_logs(tmp_path, name):
    folder = made_by(libraries.trainer_run, tmp_path / name)
    (folder / "train_results.json").write_text("{")
    own = checked(folder)[name]
    assert own.summary.kind == "save_pretrained" and not own.has_step
    assert not [f for f in own.reference.files if "results" in f or "checkpoint-" in f]
    assert steps_in(folder) == [2, 4]


def test_an_accelerate_run_is_listed_verified_and_loaded(tmp_path):
    folder = made_by(libraries.accelerate_run, tmp_path / "out") / "checkpoints"
    summaries = [entry.summary for entry in checked(folder).values()]
    assert [(each.kind, each.checksummed) for each in summaries] == [
        ("Accelerate", False),
        ("Accelerate", True),
    ]
    assert steps_in(folder) == [0, 1]
    for each in folder.iterdir():
        expected = {p.stem.removeprefix("pytorch_"): read_by_its_library(p) for p in each.iterdir()}
        assert_same(surefoot.load(each), expected)


def test_a_lightning_run_is_listed_verified_and_loaded(tmp_path):
    folder = made_by(libraries.lightning_run, tmp_path / "out")
    assert steps_in(folder) == [2, 4] and not problem(folder)
    assert_same(surefoot.load(folder), read_by_its_library(folder / "epoch=1-step=4.ckpt"))


def test_shards_are_joined_under_model(tmp_path):
    folder = made_by(libraries.sharded_model, tmp_path / "out")
    expected = libraries.tiny_model().state_dict()
    del expected["lm_head.weight"]  # It is tied to the embedding, and is saved once.
    assert len(list(folder.glob("*-of-*"))) > 1
    assert_same(surefoot.load(folder)["model"], expected)
    for path in folder.glob("model*"):
        with without(path):
            assert path.name in problem(folder)


@pytest.mark.parametrize(
    ("maker", "inner"),
    [
        (libraries.trainer_run, "checkpoint-4"),
        (libraries.peft_run, "checkpoint-4"),
        (libraries.accelerate_run, "checkpoints/checkpoint_0"),
        (libraries.accelerate_run, "checkpoints/checkpoint_1"),
        (libraries.sharded_model, ""),
        (libraries.lightning_run, ""),
    ],
)
def test_cutting_any_file_is_caught(tmp_path, maker, inner):
    assert_cuts_are_caught(made_by(maker, tmp_path / "out") / inner, but="README.md")


@pytest.mark.parametrize(
    ("maker", "inner", "names"),
    [
        (
            libraries.trainer_run,
            "checkpoint-4",
            "model.safetensors config.json scheduler.pt rng_state.pth trainer_state.json",
        ),
        (libraries.peft_run, "checkpoint-4", "adapter_model.safetensors adapter_config.json"),
        (libraries.peft_run, "", "adapter_model.safetensors adapter_config.json"),
        (
            libraries.accelerate_run,
            "checkpoints/checkpoint_0",
            "model.safetensors random_states_0.pkl",
        ),
    ],
)
def test_a_missing_file_is_named(tmp_path, maker, inner, names):
    folder = made_by(maker, tmp_path / "out") / inner
    for name in names.split():
        with without(folder / name):
            assert f"has no '{name}'" in problem(folder)


@pytest.mark.parametrize(
    ("maker", "optimizer"),
    [
        (libraries.trainer_run, "checkpoint-4/optimizer.pt"),
        (libraries.accelerate_run, "checkpoints/checkpoint_0/optimizer.bin"),
    ],
)
def test_a_folder_without_its_optimizer_still_has_its_weights(tmp_path, maker, optimizer):
    (path := made_by(maker, tmp_path / "out") / optimizer).unlink()
    state = surefoot.load(path.parent)
    assert "model" in state and "optimizer" not in state


def test_a_trainer_killed_after_any_file_is_passed_over(checkpoint, caplog):
    order = "config generation_config model chat tokenizer_ tokenizer. training optim sched rng"
    for start in ["trainer_state", *reversed(order.split())]:
        next(checkpoint.glob(start + "*")).unlink()
        assert "incomplete Trainer checkpoint" in problem(checkpoint)
        assert steps_in(checkpoint.parent) == [2]
    assert not any(checkpoint.iterdir())
    assert surefoot.load(checkpoint.parent)["trainer_state"]["global_step"] == 2
    assert "checkpoint-4" in caplog.text


def test_a_flipped_bit_in_the_optimizer_is_caught(checkpoint):
    moments = torch.load(checkpoint / "optimizer.pt")["state"][0]["exp_avg"].numpy().tobytes()
    data = (checkpoint / "optimizer.pt").read_bytes()
    (checkpoint / "optimizer.pt").write_bytes(data.replace(moments, moments[::-1]))
    assert "optimizer.pt" in problem(checkpoint)
    assert surefoot.load(checkpoint.parent)["trainer_state"]["global_step"] == 2


def test_json_that_was_edited_by_hand_reads_the_same(checkpoint):
    before = surefoot.load(checkpoint)["trainer_state"]
    for path in checkpoint.glob("*.json"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert not problem(checkpoint) and surefoot.load(checkpoint)["trainer_state"] == before


def test_a_renamed_checkpoint_keeps_its_step(checkpoint, tmp_path):
    assert steps_in(checkpoint.rename(tmp_path / "best-1")) == [4]


def test_the_files_of_transformers_4_and_of_several_ranks(checkpoint):
    weights = safetensors.torch.load_file(checkpoint / "model.safetensors")
    torch.save(weights, checkpoint / "pytorch_model.bin")
    for rank in range(3):
        shutil.copy(checkpoint / "rng_state.pth", checkpoint / f"rng_state_{rank}.pth")
    for name in ("model.safetensors", "rng_state.pth"):
        (checkpoint / name).unlink()
    (checkpoint / "vocab.txt").write_text("".join(f"{word}\n" for word in libraries.WORDS))
    (checkpoint / "spiece.model").write_bytes(b"\n\x03\n\x01a\x12\x00\x1a\x02\n\x00")
    assert checked(checkpoint)["checkpoint-4"].summary.checksummed
    assert_same(surefoot.load(checkpoint)["model"], weights)
    assert_cuts_are_caught(checkpoint)
    with without(checkpoint / "rng_state_1.pth"):
        assert "rng_state_1.pth" in problem(checkpoint)
    (checkpoint / "vocab.txt").write_text("\n".join(libraries.WORDS))
    assert not problem(checkpoint)
    (checkpoint / "vocab.txt").write_text("[PAD]\n")
    assert "1 of 16 lines" in problem(checkpoint)


def test_only_tokenizer_json_can_show_that_a_vocabulary_is_cut(tmp_path):
    """`EsmTokenizer` saves its tokens joined by newlines, and no `tokenizer.json`."""
    safetensors.torch.save_file({"w": torch.ones(9)}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"model_type": "esm"}')
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "EsmTokenizer"}')
    texts = {"vocab.txt": "<cls>\nL\n<mask>", "merges.txt": "#version: 0.2\nab cd\nef gh"}
    model = {"vocab": {"<cls>": 0, "L": 1, "<mask>": 2}, "merges": [["ab", "cd"], ["ef", "gh"]]}
    for has_entries in (False, True):
        if has_entries:
            (tmp_path / "tokenizer.json").write_text(json.dumps({"model": model}))
        for name, text in texts.items():
            for cut in (text[:-1], text.rpartition("\n")[0]):
                (tmp_path / name).write_bytes(cut.encode())
                assert (name in problem(tmp_path)) == has_entries
            for ending in ("\n", "\r\n", "\nadded", ""):
                (tmp_path / name).write_bytes((text + ending).encode())
                assert checked(tmp_path) and not problem(tmp_path), (name, ending)


def test_deepspeeds_layout(checkpoint):
    (shares := checkpoint / "global_step4").mkdir()
    (checkpoint / "latest").write_text("global_step4")
    (checkpoint / "scheduler.pt").rename(shares / "mp_rank_00_model_states.pt")
    for rank in range(3):
        name = f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
        shutil.copy(checkpoint / "optimizer.pt", shares / name)
    (checkpoint / "optimizer.pt").unlink()
    assert "model" in surefoot.load(checkpoint)
    assert_cuts_are_caught(checkpoint, but="latest")
    with without(shares / name.replace("rank_2", "rank_1")):
        assert "zero_pp_rank_1" in problem(checkpoint)
    for name in ("model.safetensors", "config.json", "generation_config.json"):
        (checkpoint / name).unlink()
    assert not problem(checkpoint)
    with pytest.raises(surefoot.SurefootError, match="resume_from_checkpoint"):
        surefoot.load(checkpoint)
    shutil.rmtree(shares)
    assert "incomplete" in problem(checkpoint)


def test_fsdps_layouts(checkpoint, tmp_path):
    (checkpoint / "optimizer.pt").rename(checkpoint / "optimizer.bin")
    torch.save({"w": torch.ones(2)}, checkpoint / "pytorch_model_fsdp.bin")
    assert checked(checkpoint)["checkpoint-4"].summary.kind == "Trainer"
    assert not problem(checkpoint)
    for pattern in ("*.bin", "*config.json", "*.safetensors"):
        for path in checkpoint.glob(pattern):
            path.unlink()
    shards = made_by(libraries.dcp_run, tmp_path / "shards")
    (shards / "step-2").rename(checkpoint / "pytorch_model_fsdp_0")
    (shards / "step-4").rename(checkpoint / "optimizer_0")
    assert list(checked(checkpoint)) == ["checkpoint-4"]
    assert_cuts_are_caught(checkpoint)
    with without(checkpoint / "optimizer_0/.metadata"):
        assert ".metadata" in problem(checkpoint)


def test_a_diffusers_script_saves_its_state_under_trainers_name(tmp_path):
    made_by(libraries.accelerate_run, tmp_path)
    folder = (tmp_path / "checkpoints/checkpoint_0").rename(tmp_path / "checkpoint-500")
    (folder / "unet").mkdir()
    (folder / "model.safetensors").rename(folder / "unet/diffusion_pytorch_model.safetensors")
    (folder / "unet/config.json").write_text("{}")
    assert [each.summary.kind for each in checked(folder).values()] == ["Accelerate"]
    assert surefoot.load(tmp_path)["unet"]["model"]["bias"].shape == (64,)
    assert_cuts_are_caught(folder)


def test_a_named_adapter_lies_in_a_folder_of_its_own(tmp_path):
    model = libraries.with_adapter(libraries.tiny_model(), "mine")
    folder = libraries.trainer_run(tmp_path, model, max_steps=2) / "checkpoint-2"
    expected = safetensors.torch.load_file(folder / "mine/adapter_model.safetensors")
    assert_same(surefoot.load(folder)["mine"]["model"], expected)


@pytest.mark.parametrize("tensors", [{}, {"lora_A": torch.zeros(0), "lora_B": torch.zeros(2, 0)}])
def test_an_adapter_with_no_weights_is_incomplete(tmp_path, tensors):
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    safetensors.torch.save_file(tensors, tmp_path / "adapter_model.safetensors")
    assert "'adapter_model.safetensors' holds no weights" in problem(tmp_path)


def test_other_folders_are_not_trainers(tmp_path):
    train(tmp_path / "checkpoint-1", [5])
    for name in ("checkpoint-2/notes.txt", "checkpoint-3/mine.pt", "project/config.json"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text("{}")
    assert not checked(tmp_path) and steps_in(tmp_path / "checkpoint-1") == [5]
    assert not checked(tmp_path / "checkpoint-9")


@pytest.mark.parametrize("number", [errno.EACCES, errno.EIO])
def test_a_forbidden_subfolder_is_skipped_but_a_failing_one_is_not(checkpoint, monkeypatch, number):
    def listed(store, folder=""):
        if store.locate(folder).rstrip(os.sep).endswith("lost+found"):
            raise OSError(number, os.strerror(number))
        return original(store, folder)

    original = local.LocalStore.list
    monkeypatch.setattr(local.LocalStore, "list", listed)
    set_waits(monkeypatch, OPERATION_PAUSES=())
    (checkpoint.parent / "lost+found").mkdir()
    if number == errno.EACCES:
        assert steps_in(checkpoint.parent) == [2, 4]
    else:
        with pytest.raises(surefoot.PathError, match="lost"):
            steps_in(checkpoint.parent)


def test_a_save_that_ends_after_the_scan_is_read_whole(checkpoint, tmp_path):
    for name in ("optimizer.pt", "scheduler.pt", "rng_state.pth", "trainer_state.json"):
        (checkpoint / name).unlink()
    reference = checked(checkpoint.parent)[checkpoint.name].reference
    made_by(libraries.trainer_run, checkpoint.parent)
    assert "optimizer" in reference.open().tree.value
    shutil.rmtree(checkpoint)
    with pytest.raises(surefoot.NotFoundError):
        reference.open()


@pytest.mark.parametrize(
    ("template", "is_whole"),
    [
        ("{# {{ #}{%- for m in ms %}{{ {'a': {'b': 1}} }}{% endfor -%}", True),
        ("{% raw %}{% if {{ {% endraw %}", True),
        ("{% set x %}it's{% endset %}{{ '{% if' if x else \"\\\"\" }}", True),
        ("{% if x %}text", False),
        ("{{ 'a }}", False),
    ],
)
def test_chat_templates(checkpoint, template, is_whole):
    (checkpoint / "chat_template.jinja").write_text(template)
    assert (not problem(checkpoint)) == is_whole
