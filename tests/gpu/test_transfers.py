"""Tensors on a CUDA device are saved as they were at the call, and filled where they lie."""

import os
import subprocess
import sys

import pytest

import surefoot

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")

LARGE = 1 << 26  # elements
in_both_modes = pytest.mark.parametrize("background", [True, False])


def save(folder, state, background=False):
    with surefoot.Run(folder, background=background) as run:
        return run.save(1, state).result()


def keep_busy():
    """Holds up the current stream for about half a second."""
    torch.cuda._sleep(10**9)


@in_both_modes
@pytest.mark.parametrize("on_another_stream", [False, True])
def test_a_change_right_after_a_save_is_not_in_it(tmp_path, background, on_another_stream):
    weight = torch.empty(LARGE, device="cuda")
    stream = torch.cuda.Stream() if on_another_stream else torch.cuda.current_stream()
    with surefoot.Run(tmp_path, keep=None, background=background) as run:
        for step in (1, 2, 3):
            weight.fill_(step)
            run.save(step, {"weight": weight})
            with torch.cuda.stream(stream):
                weight.zero_()
            torch.cuda.synchronize()
    saved = [set(map(float, (w.min(), w.max()))) for w in each_saved(tmp_path, "weight")]
    assert sorted(saved, key=min) == [{1}, {2}, {3}]


def each_saved(folder, name):
    return (checkpoint.read(name) for checkpoint in surefoot.checkpoints(folder))


@in_both_modes
def test_a_save_waits_for_the_work_on_the_callers_stream(tmp_path, background):
    with torch.cuda.stream(torch.cuda.Stream()):
        weight = torch.zeros(LARGE, device="cuda")
        keep_busy()
        weight += 1
        checkpoint = save(tmp_path, {"weight": weight}, background)
    assert checkpoint.read("weight").min() == 1


def test_a_load_waits_for_the_work_on_every_stream_and_has_ended_when_it_returns(tmp_path):
    save(tmp_path, {"weight": torch.ones(LARGE)})
    weight = torch.zeros(LARGE, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        keep_busy()
        weight.fill_(2)
    surefoot.load(tmp_path, {"weight": weight})
    with torch.cuda.stream(torch.cuda.Stream()):
        assert (weight == 1).all()
    torch.cuda.synchronize()
    assert (weight == 1).all()


def test_a_tensor_may_be_freed_and_its_memory_reused_once_save_returns(tmp_path):
    with surefoot.Run(tmp_path) as run:
        run.save(1, {"weight": torch.ones(LARGE, device="cuda")})
        torch.zeros(LARGE, device="cuda")
    assert surefoot.load(tmp_path)["weight"].min() == 1


@in_both_modes
def test_every_layout_and_type_comes_back(tmp_path, background):
    def noise():
        return torch.randn(61, 33, 47, 51, device="cuda")

    state = {
        "plain": noise(),
        "offset": noise().view(-1)[3:],
        "channels last": noise().to(memory_format=torch.channels_last),
        "transposed": noise().transpose(0, 3),
        "float8": noise().to(torch.float8_e4m3fn),
        "bfloat16": noise().bfloat16(),
        "bool": noise() > 0,
        "complex": torch.complex(noise(), noise()),
        "conjugate": torch.complex(noise(), noise()).conj(),
        "parameter": torch.nn.Parameter(noise()),
        "empty": noise()[:0],
        "scalar": noise().sum(),
        "on the host": noise().cpu(),
    }
    with torch.inference_mode():
        state["inference"] = noise()
        inference = torch.zeros_like(state["inference"])
    save(tmp_path, state, background)
    target = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
    target |= {"inference": inference, "parameter": torch.nn.Parameter(noise())}
    addresses = [tensor.data_ptr() for tensor in target.values()]
    surefoot.load(tmp_path, target)
    assert [tensor.data_ptr() for tensor in target.values()] == addresses
    for name, tensor in state.items():
        assert torch.equal(tensor.to(torch.cfloat), target[name].to(torch.cfloat)), name


@in_both_modes
def test_a_state_over_several_files_is_checked_before_any_of_it_is_filled(tmp_path, background):
    state = {f"w{n}": torch.randn(LARGE, device="cuda") for n in range(4)}
    checkpoint = save(tmp_path, state | {"tied": state["w2"]}, background)
    target = {name: torch.zeros(LARGE, device="cuda") for name in [*state, "tied"]}
    checkpoint.load(target)
    assert all(map(torch.equal, target.values(), [*state.values(), state["w2"]]))
    with open(max(tmp_path.glob("*.data-*")), "r+b") as file:
        file.seek(-9, os.SEEK_END)
        file.write(b"damaged")
    for tensor in target.values():
        tensor.zero_()
    with pytest.raises(surefoot.DamagedError):
        checkpoint.load(target)
    assert not any(tensor.any() for tensor in target.values())


def test_nan_on_the_device_does_not_displace_the_last_finite_checkpoint(tmp_path):
    weight = torch.ones(1 << 20, device="cuda")
    with surefoot.Run(tmp_path, keep=1) as run:
        for step in (1, 2, 3):
            run.save(step, {"weight": weight})
            weight[-1] = torch.nan
    assert {checkpoint.step for checkpoint in surefoot.checkpoints(tmp_path)} == {1, 3}


PINNED = """
import sys, psutil, torch, surefoot

state = [torch.zeros(size, device="cuda") for size in (550_000_000, 3_000_001, 70_000)]
before = psutil.Process().memory_info().rss
with surefoot.Run(sys.argv[1]) as run:
    for step in (1, 2):
        run.save(step, state).result()
    print((psutil.Process().memory_info().rss - before) / sum(each.nbytes for each in state))
"""


def test_a_snapshot_just_over_a_power_of_two_takes_the_memory_of_its_state(tmp_path):
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    ratio = subprocess.check_output([sys.executable, "-c", PINNED, tmp_path], env=variables)
    assert 0.95 < float(ratio) < 1.05
