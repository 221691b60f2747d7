"""Dropout on a GPU draws from the device's generator, which goes with PyTorch's default one."""

import os
import subprocess
import sys

import pytest

import surefoot

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def train(folder, steps, generators, workers):
    torch.manual_seed(0)
    layers = torch.nn.Linear(8, 64), torch.nn.Dropout(0.5), torch.nn.Linear(64, 1)
    model = torch.nn.Sequential(*layers).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    options = {"shuffle": True, "num_workers": workers, "pin_memory": True}
    data = surefoot.Resumable(torch.utils.data.DataLoader(torch.randn(20, 8), 4, **options))
    state = {"model": model, "optimizer": optimizer, "data": data, "rng": generators}
    with surefoot.Run(folder) as run:
        _, step = run.resume(state)
        while step < steps:
            for batch in data:
                assert batch.is_pinned()
                optimizer.zero_grad()
                model(batch.cuda(non_blocking=True)).square().mean().backward()
                optimizer.step()
                step += 1
                run.save(step, state)
                if step == steps:
                    break
    return [parameter.tolist() for parameter in model.parameters()]


@pytest.mark.parametrize(
    ("generators", "workers"), [(torch.default_generator, 0), (surefoot.RandomState(), 2)]
)
def test_a_model_with_dropout_resumes_exactly(tmp_path, generators, workers):
    unbroken = train(tmp_path / "unbroken", 8, generators, workers)
    train(tmp_path / "stopped", 3, generators, workers)
    assert train(tmp_path / "stopped", 8, generators, workers) == unbroken


def in_new_process(code, folder, **environment):
    start = "import sys, torch, surefoot\nstate = {'rng': surefoot.RandomState()}\n"
    command = [sys.executable, "-c", start + code, str(folder)]
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **environment}
    return subprocess.check_output(command, env=variables, text=True).strip()


def test_it_loads_before_the_device_is_initialised_and_where_there_is_none(tmp_path):
    torch.rand(3, device="cuda")
    with surefoot.Run(tmp_path) as run:
        run.save(1, {"rng": surefoot.RandomState()})
    load = "torch.manual_seed(5)\nsurefoot.load(sys.argv[1], state)\n"
    for device, environment in (("cuda", {}), ("cpu", {"CUDA_VISIBLE_DEVICES": ""})):
        code = f"{load}print(torch.rand(3, device='{device}').tolist())"
        drawn = str(torch.rand(3, device=device).tolist())
        assert in_new_process(code, tmp_path, **environment) == drawn


def test_a_save_initialises_no_device_and_then_leaves_a_devices_generator_alone(tmp_path):
    code = "with surefoot.Run(sys.argv[1]) as run: run.save(1, state)\n"
    assert in_new_process(code + "print(torch.cuda.is_initialized())", tmp_path) == "False"
    before = torch.cuda.get_rng_state()
    surefoot.load(tmp_path, {"rng": surefoot.RandomState()})
    assert torch.equal(torch.cuda.get_rng_state(), before)
