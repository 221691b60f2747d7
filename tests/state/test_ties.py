"""Names that stand for the same memory are stored once, and load as if they were not."""

import numpy as np
import pytest
from safetensors.numpy import load_file
from support.runs import data_of

import surefoot


def saved(folder, state):
    with surefoot.Run(folder) as run:
        return run.save(1, state).result()


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("length", [10, 100_000])
@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_ties_are_found_afresh_at_each_save(tmp_path, background, length, library):
    module = pytest.importorskip(library)
    with surefoot.Run(tmp_path, background=background) as run:
        for step, ties in enumerate(["aab", "abb", "abc", "aba", "aaa", "aab"]):
            arrays = {tie: module.arange(length) + ord(tie) + step for tie in ties}
            state = {name: arrays[tie] for name, tie in zip("zyx", ties)}
            checkpoint = run.save(step, state).result()
            assert set(load_file(data_of(checkpoint))) == {"zyx"[ties.index(t)] for t in ties}
            loaded = checkpoint.load()
            np.testing.assert_equal(loaded, {name: np.asarray(a) for name, a in state.items()})
            loaded["z"] += 1
            assert loaded["y"][0] == state["y"][0]
            assert loaded["x"][0] == state["x"][0]


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_other_views_of_the_same_memory_are_not_ties(tmp_path, library):
    module = pytest.importorskip(library)
    square = module.arange(200 * 200).reshape(200, 200)
    state = [square, square.T, square[:100], square.reshape(-1), square.view(module.float64)]
    if library == "torch":
        state += [waves := square * 1j, waves.conj()]
    for loaded, array in zip(saved(tmp_path, state).load(), state):
        expected = array.resolve_conj().numpy() if library == "torch" else array
        np.testing.assert_array_equal(loaded, expected, strict=True)


def test_tied_weights_of_a_model_load_into_one_that_is_not_tied(tmp_path):
    torch = pytest.importorskip("torch")

    def layers():
        return torch.nn.Sequential(*(torch.nn.Linear(600, 600, bias=False) for _ in range(40)))

    model, target = layers(), layers()
    for layer in model:
        layer.weight = model[0].weight
    assert list(load_file(data_of(saved(tmp_path, {"model": model})))) == ["model/0.weight"]
    surefoot.load(tmp_path, {"model": target})
    assert all(torch.equal(layer.weight, model[0].weight) for layer in target)
    assert len({layer.weight.data_ptr() for layer in target}) == 40


def test_very_many_names_do_not_multiply_the_memory_of_a_load(tmp_path):
    torch = pytest.importorskip("torch")
    weight, data = torch.arange(1 << 17), bytes(range(256)) * 4096
    checkpoint = saved(tmp_path, {"w": [weight] * 2000, "b": [data] * 2000})
    checkpoint.verify()
    loaded = checkpoint.load()
    assert len({array.ctypes.data for array in loaded["w"]}) == 1
    assert not loaded["w"][0].flags.writeable
    np.testing.assert_array_equal(loaded["w"][-1], weight)
    assert len(set(map(id, loaded["b"]))) == 1
    assert loaded["b"][-1] == data
    grown = checkpoint.load({"w": []})["w"]
    assert len({tensor.data_ptr() for tensor in grown}) == 1
    assert torch.equal(grown[-1], weight)
