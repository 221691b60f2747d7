"""From the checkpoint that training left to a folder that `from_pretrained` loads."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file, save_model
from support import forking, libraries
from support.commands import contents
from support.libraries import made_by, tiny_model
from support.runs import flip

import surefoot

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # of DCP and Trainer on one CPU


def assert_loads_as(folder, model):
    loaded, report = type(model).from_pretrained(folder, dtype="auto", output_loading_info=True)
    assert not any(report.values()), report
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    return loaded


def by_dcp(model, folder):
    dcp.save({"model": model.state_dict(), "step": 3}, checkpoint_id=folder / "step-3")
    return [folder / "step-3"]


def by_run(model, folder):
    with surefoot.Run(folder / "run") as run:
        run.save(3, {"model": model, "optimizer": torch.optim.AdamW(model.parameters())})
    return [folder / "run"]


def by_lightning(model, folder, prefix="model."):
    weights = {prefix + name: value for name, value in model.state_dict().items()}
    state = {"state_dict": weights, "global_step": 3, "pytorch-lightning_version": "2.6.0"}
    torch.save(state, folder / "last.ckpt")
    return [folder / "last.ckpt"]


def by_lightning_compiled(model, folder):
    return [*by_lightning(model, folder, "net._orig_mod."), "--rename", "net.="]


def by_every_wrapper(model, folder):
    inner = ".0._fsdp_wrapped_module._checkpoint_wrapped_module."
    weights = {
        f"_orig_mod.module.{n.replace('.0.', inner)}": v for n, v in model.state_dict().items()
    }
    torch.save(weights, folder / "weights.pt")
    return [folder / "weights.pt"]


@pytest.mark.parametrize(
    "saver", [by_dcp, by_run, by_lightning, by_lightning_compiled, by_every_wrapper]
)
def test_a_checkpoint_becomes_a_sharded_model_in_half_precision(tmp_path, command, saver):
    model, out = tiny_model(), tmp_path / "out" / "gpt-1.5b"
    model.config.dtype = torch.float32
    model.config.save_pretrained(tmp_path / "base")
    source, *flags = saver(model, tmp_path)
    flags += ["--config", tmp_path / "base", "--dtype", "bfloat16", "--max-shard-size", "1KB"]
    command("export", source, out, *flags)
    loaded = assert_loads_as(out, model.bfloat16())
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    config = json.loads((out / "config.json").read_text())
    assert (config["dtype"], config["torch_dtype"]) == ("bfloat16", "bfloat16")
    model.save_pretrained(tmp_path / "theirs", max_shard_size="1KB")
    assert {*os.listdir(out), "generation_config.json"} == {*os.listdir(tmp_path / "theirs")}
    ours, theirs = (
        json.loads((each / "model.safetensors.index.json").read_text())
        for each in (out, tmp_path / "theirs")
    )
    assert ours["weight_map"].keys() == theirs["weight_map"].keys()
    assert ours["metadata"]["total_size"] == theirs["metadata"]["total_size"]
    assert os.listdir(out.parent) == [out.name]


def test_a_model_trained_under_fsdp2_keeps_its_logits(tmp_path, command):
    tiny_model().save_pretrained(base := tmp_path / "base")
    modules = "torch.distributed.checkpoint.state_dict", "transformers.models.gpt2.modeling_gpt2"
    with forking.having_imported(*modules) as launch:
        script = Path(__file__).with_name("fsdp_rank.py")
        launch([[script, base, tmp_path]] * 2, forking.two_ranks())
    out = command("export", tmp_path / "step-1", tmp_path / "published", "--config", base).out
    assert "Took 'app/model', and left out 'app/optim'" in out
    before, after = (
        transformers.AutoModelForCausalLM.from_pretrained(each)(torch.arange(8)[None]).logits
        for each in (base, tmp_path / "published")
    )
    assert torch.equal(after, torch.load(tmp_path / "logits-0.pt"))
    assert not torch.equal(before, after)


def test_a_head_that_differs_from_the_embeddings_is_kept(tmp_path, command):
    (model := tiny_model()).config.save_pretrained(tmp_path / "base")
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight + 1)
    source, out = by_run(model, tmp_path)[0], tmp_path / "out"
    assert "values differ" in command("export", source, out, "--config", tmp_path / "base").out
    assert_loads_as(out, model)


@pytest.mark.parametrize("source", ["", "checkpoint-4", "checkpoint-4/model.safetensors"])
def test_trainer_brings_its_own_config_and_tokenizer(tmp_path, command, source):
    run, out = made_by(libraries.trainer_run, tmp_path / "run"), tmp_path / "v1.0"
    command("export", run / source, out)
    assert_loads_as(out, transformers.GPT2LMHeadModel.from_pretrained(run))
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template == libraries.TEMPLATE
    assert set(os.listdir(out)) == {
        *("config.json", "generation_config.json", "model.safetensors"),
        *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"),
    }


def test_an_average_of_trainers_takes_only_one_runs_checkpoints(tmp_path, command):
    run = made_by(libraries.trainer_run, tmp_path / "run")
    state = json.loads((run / "checkpoint-2/trainer_state.json").read_text())
    earlier = shutil.copytree(run / "checkpoint-2", run / "checkpoint-3")
    state |= {"global_step": 3, "log_history": [{"loss": 9.0, "step": 3}]}
    (earlier / "trainer_state.json").write_text(json.dumps(state))
    report = command("export", run, tmp_path / "mean", "--average", 2, "--json").json
    assert report["averaged"] == [str(run / "checkpoint-4"), str(run / "checkpoint-2")]
    a, b = (load_file(f"{each}/model.safetensors") for each in report["averaged"])
    mean = {name: (a[name] + b[name]) / 2 for name in a}
    torch.testing.assert_close(load_file(tmp_path / "mean/model.safetensors"), mean, rtol=0, atol=0)


def test_an_adapter_stays_an_adapter(tmp_path, command):
    import peft

    run, out = made_by(libraries.peft_run, tmp_path / "run"), tmp_path / "out"
    tiny_model().config.save_pretrained(base := tmp_path / "base")
    command("export", run / "checkpoint-4", out, "--config", base, "--max-shard-size", "10")
    ours, theirs = (peft.PeftModel.from_pretrained(tiny_model(), each) for each in (out, run))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert not (out / "config.json").exists()

    whole = by_run(tiny_model(), tmp_path / "whole")[0]
    assert "none of LoRA" in command("export", whole, tmp_path / "x", "--config", run, status=1).err
    source, out = by_run(theirs, tmp_path / "own")[0], tmp_path / "from-run"
    assert "merge_and_unload" in command("export", source, out, "--config", base, status=1).err
    assert "--rename .default=" in command("export", source, out, "--config", run, status=1).err


@pytest.mark.parametrize("targets", [["c_attn", "wpe"], None], ids=["LoRA", "IA3"])
def test_the_remedy_for_a_live_adapters_names_loses_no_weight(tmp_path, command, targets):
    import peft

    kind = peft.LoraConfig if targets else peft.IA3Config
    model = peft.get_peft_model(
        tiny_model(), kind(target_modules=targets, modules_to_save=["ln_f"])
    )
    for each in model.parameters():
        each.data += each.requires_grad
    model.peft_config["default"].save_pretrained(tmp_path / "base")
    words = ["export", *by_run(model, tmp_path), tmp_path / "out", "--config", tmp_path / "base"]
    remedy = command(*words, status=1).err.partition("Pass ")[2].partition(" or ")[0]
    command(*words, "--rename", "default.=", status=1)
    command(*words, *remedy.split())
    loaded = peft.PeftModel.from_pretrained(tiny_model(), tmp_path / "out")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_renaming_a_layer_still_drops_lightnings_attribute(tmp_path, command):
    (model := tiny_model()).config.save_pretrained(tmp_path / "base")
    flags = ["--config", tmp_path / "base", "--rename", "ln_f.=norm."]
    command("export", *by_lightning(model, tmp_path, "net."), tmp_path / "out", *flags)
    assert "transformer.norm.weight" in load_file(tmp_path / "out" / "model.safetensors")


def test_one_shard_is_not_published_as_the_model(tmp_path, command):
    tiny_model().save_pretrained(tmp_path / "model", max_shard_size="1KB")
    shard = min((tmp_path / "model").glob("*.safetensors"))
    assert "one shard" in command("export", shard, tmp_path / "out", status=1).err
    command("export", shard, tmp_path / "shard.npz")


def test_a_tie_that_was_saved_under_the_heads_name_is_not_called_broken(tmp_path, command):
    (model := tiny_model()).config.save_pretrained(tmp_path)
    save_model(model, tmp_path / "weights.safetensors")
    assert "differ" not in command("export", tmp_path / "weights.safetensors", tmp_path / "out").out
    assert_loads_as(tmp_path / "out", model)


def test_a_damaged_shard_publishes_nothing(tmp_path, command):
    dcp.save(
        {"model": {"w": torch.full([3_000_000], 0.5)}},
        checkpoint_id=(source := tmp_path / "step-3"),
    )
    assert "no 'config.json'" in command("export", source, tmp_path / "whole").out
    shard = next(source.glob("*.distcp"))
    flip(shard, shard.read_bytes().index(b"\0\0\0?" * 9) + 3, 0x40)  # The first is now 2 ** 127.
    before = contents(tmp_path)
    for flags in ([], ["--dtype", "float16"]):
        assert (
            "is damaged" in command("export", source, tmp_path / "published", *flags, status=1).err
        )
        assert contents(tmp_path) == before


TYPES = ("float64", "float32", "float16", "bfloat16")


@pytest.mark.parametrize("dtype", TYPES)
def test_a_cast_rounds_as_pytorch_does(tmp_path, command, dtype):
    torch.manual_seed(0)
    halves = torch.arange(1, 0x7BFF, dtype=torch.int16).view(torch.float16).double()
    ties = (halves[1:] + halves[:-1]) / 2
    special = torch.tensor(
        [torch.inf, -torch.inf, torch.nan, -0.0, 1e-40, 1e-300], dtype=ties.dtype
    )
    values = torch.cat([halves, ties, special, torch.randn(999, dtype=ties.dtype)])
    values = values[(values.abs() < 65_000) | ~values.isfinite()]
    values = torch.cat([values, values * (1 + 2**-40), values * -(1 - 2**-40)])
    state = {name: values.to(getattr(torch, name)) for name in TYPES} | {"n": torch.arange(3)}
    torch.save(state, tmp_path / "x.pt")
    command("export", tmp_path / "x.pt", tmp_path / "x.safetensors", "--dtype", dtype)
    cast = state | {name: state[name].to(getattr(torch, dtype)) for name in TYPES}
    found = load_file(tmp_path / "x.safetensors")
    torch.testing.assert_close(found, cast, rtol=0, atol=0, equal_nan=True)


def test_deepspeeds_shares_become_whole_weights(tmp_path, command):
    source = Path(__file__).parents[1] / "fixtures/deepspeed/trainer"
    command("export", source, tmp_path / "out")
    found, whole = load_file(tmp_path / "out/model.safetensors"), load_file(f"{source}.safetensors")
    whole.pop("lm_head.weight", None)  # Its config ties it.
    torch.testing.assert_close(found, whole, rtol=0, atol=0)


@pytest.mark.parametrize("case", ["stage-2", "trainer"])
def test_shares_without_the_frozen_weights_are_no_model(tmp_path, command, case):
    saved = Path(__file__).parents[1] / "fixtures/deepspeed"
    command("export", saved / "stage-1", tmp_path / "whole")
    source = shutil.copytree(saved / case, tmp_path / case)
    for path in source.rglob("*_model_states.pt"):
        torch.save(torch.load(path, weights_only=False) | {"frozen_param_shapes": None}, path)
    assert "exclude_frozen" in command("export", source, tmp_path / "out", status=1).err
    command("export", source, tmp_path / "trained.safetensors")


@pytest.mark.parametrize("options", [(), ("--average", "2")], ids=["newest", "average"])
def test_a_folder_of_several_series_lists_the_choices(tmp_path, command, options):
    (run := tmp_path / "run").mkdir()
    for name in ("model_1.pt", "ema_1.pt", "model_2.pt", "ema_2.pt"):
        torch.save({"w": torch.ones(2)}, run / name)
    refusal = command("export", run, tmp_path / "out", *options, status=1).err
    assert "model_2.pt" in refusal and "ema_2.pt" in refusal and not (tmp_path / "out").exists()
    command("export", run / "ema_2.pt", tmp_path / "out", *options)
