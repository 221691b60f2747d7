"""Loading what DeepSpeed's ZeRO saved. `fixtures/deepspeed/make.py` made the folders."""

import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from support.libraries import assert_cuts_are_caught, checked, problem

import surefoot

SAVED = Path(__file__).parents[1] / "fixtures/deepspeed"
CASES = ["stage-1", "stage-2", "stage-3", "trainer", "lightning"]


def copied(case, tmp_path):
    return shutil.copytree(SAVED / case, tmp_path / case)


def edit(path, change):
    change(state := torch.load(path, weights_only=False))
    torch.save(state, path)


@pytest.mark.parametrize("case", CASES)
def test_the_weights_are_those_of_deepspeeds_own_converter(case):
    key = "state_dict" if case == "lightning" else "model"
    expected = safetensors.torch.load_file(SAVED / f"{case}.safetensors")
    loaded = surefoot.load(SAVED / case)[key]
    if case == "stage-1":  # The converter loses the frozen weights of this stage.
        module = torch.load(next(SAVED.glob("stage-1/*/mp_rank_00*")), weights_only=False)["module"]
        expected |= {name: module[name] for name in ("frozen.weight", "frozen.bias")}
    assert loaded.keys() == expected.keys()
    [entry] = checked(SAVED / case).values()
    assert entry.about.step == 2 and entry.summary.checksummed
    reader = entry.reference.open()
    for name, tensor in expected.items():
        whole = (tensor.float() if tensor.is_floating_point() else tensor).numpy()
        np.testing.assert_array_equal(loaded[name], whole, strict=True)
        assert b"".join(map(bytes, reader.blocks(f"{key}/{name}"))) == whole.tobytes()


@pytest.mark.parametrize("case", CASES)
def test_a_folder_that_lacks_any_ranks_file_is_incomplete(tmp_path, case):
    folder = copied(case, tmp_path)
    assert not problem(folder)
    for path in list(folder.rglob("*_states.pt")):
        path.rename(tmp_path / "aside")
        assert "incomplete" in problem(folder) and path.name in problem(folder)
        (tmp_path / "aside").rename(path)


def test_a_cut_or_a_flipped_bit_is_caught(tmp_path):
    folder = copied("stage-3", tmp_path)
    assert_cuts_are_caught(folder, but="latest")
    [path] = folder.glob("*/bf16_zero_pp_rank_1_*")
    last = surefoot.load(folder)["model"]["embedding.weight"].flat[-1].tobytes()
    path.write_bytes(path.read_bytes().replace(last, bytes([last[0] ^ 1]) + last[1:]))
    with pytest.raises(surefoot.DamagedError, match=f"{path.name}.*checksum"):
        surefoot.load(folder)


def test_a_model_resumes_from_trainers_shares(tmp_path):
    import transformers

    config = transformers.AutoConfig.from_pretrained(SAVED / "trainer/checkpoint-2")
    model = transformers.GPT2LMHeadModel(config)
    with surefoot.Run(tmp_path) as run:
        assert run.resume({"model": model}, SAVED / "trainer")[1] == 2
    expected = safetensors.numpy.load_file(SAVED / "trainer.safetensors")
    for name, tensor in model.state_dict().items():
        np.testing.assert_array_equal(tensor, expected[name])


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda state: state.update(mp_world_size=2), "also split"),
        (lambda state: state["param_shapes"][0].popitem(), "do not add up"),
        (lambda state: state.update(frozen_param_shapes=None), "no values for 'frozen.weight'"),
    ],
)
def test_what_cannot_be_joined_is_refused_but_is_not_damaged(tmp_path, change, reason):
    folder = copied("stage-3", tmp_path)
    edit(folder / "global_step2/zero_pp_rank_0_mp_rank_00_model_states.pt", change)
    assert checked(folder) and not problem(folder)
    with pytest.raises(surefoot.SurefootError, match=reason):
        surefoot.load(folder)


def test_files_of_two_steps_are_damage(tmp_path):
    folder = copied("stage-3", tmp_path)
    path = folder / "global_step2/zero_pp_rank_1_mp_rank_00_model_states.pt"
    edit(path, lambda state: state.update(global_steps=1))
    assert "same step" in problem(folder)


@pytest.mark.parametrize("case", ["stage-1", "stage-3"])
def test_a_node_that_keeps_only_its_own_shares_is_whole(tmp_path, case):
    folder = copied(case, tmp_path) / "global_step2"
    local = {"checkpoint": {"use_node_local_storage": True}}
    for path in list(folder.glob("*zero_pp_rank_0_*")):
        path.unlink()
    edit(next(folder.glob("*_model_states.pt")), lambda state: state["ds_config"].update(local))
    assert checked(folder) and not problem(folder)
    with pytest.raises(surefoot.SurefootError, match="each node saved its own"):
        surefoot.load(folder)


def test_an_empty_adapter_beside_the_shares_gives_way_to_them(tmp_path):
    folder = copied("trainer", tmp_path) / "checkpoint-2"
    safetensors.numpy.save_file({"lora_A": np.zeros(0)}, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text("{}")
    assert not problem(folder) and "lm_head.weight" in surefoot.load(folder)["model"]


def test_one_tensor_of_large_shares_takes_little_memory(tmp_path):
    shapes = {f"w{number}": torch.Size([1001, 1000]) for number in range(15)}
    row = torch.rand(15 * 1001 * 1000)
    torch.save({"module": {}, "param_shapes": [shapes]}, tmp_path / "mp_rank_00_model_states.pt")
    for rank, half in enumerate(row.chunk(2)):
        share = {"partition_count": [2], "single_partition_of_fp32_groups": [half.clone()]}
        path = tmp_path / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
        torch.save({"optimizer_state_dict": share}, path)
    [entry] = checked(tmp_path).values()
    reader = entry.reference.open()
    reader.read(["model/w0", "model/w14"])  # Checking a share takes a buffer for each thread.
    tracemalloc.start()
    try:
        [middle] = reader.read(["model/w7"]).values()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert np.array_equal(middle, row.reshape(15, 1001, 1000)[7]) and peak < 4 * middle.nbytes
    tied = {"shared_params": {f"copy{number}": "w0" for number in range(10_000)}}
    edit(tmp_path / "mp_rank_00_model_states.pt", lambda state: state.update(tied))
    with pytest.raises(surefoot.SurefootError, match="expand past the limit"):
        len(entry.reference.open().tensors)
    edit(tmp_path / "mp_rank_00_model_states.pt", lambda state: state.pop("shared_params"))
    with path.open("r+b") as file:
        file.seek(1_000_000)
        file.write(b"damage")
    with pytest.raises(surefoot.DamagedError, match="checksum"):
        list(entry.reference.open().blocks("model/w7"))
