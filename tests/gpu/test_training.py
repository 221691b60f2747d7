"""Training on a GPU resumes exactly, in the ways that people train there."""

import pytest

import surefoot

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
nn = torch.nn


def network(dtype=torch.float32, width=2048):
    layers = nn.Linear(width, width), nn.Dropout(0.3), nn.GELU(), nn.Linear(width, width)
    return nn.Sequential(*layers).to("cuda", dtype)


def take_step(model, optimizer):
    first = next(model.parameters())
    optimizer.zero_grad()
    batch = torch.ones(8, first.shape[1], device="cuda", dtype=first.dtype)
    model(batch).float().square().mean().backward()
    optimizer.step()


def trained(model, **options):
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    take_step(model, optimizer)
    return {"model": model, "optimizer": optimizer}


def save(folder, state):
    with surefoot.Run(folder) as run:
        run.save(1, state)


def moments(optimizer):
    return [tensor for each in optimizer.state.values() for tensor in each.values()]


@pytest.mark.parametrize(
    ("dtype", "options"),
    [(torch.bfloat16, {}), (torch.float32, {"fused": True}), (torch.float32, {"capturable": True})],
)
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, dtype, options):
    def train(folder, steps):
        torch.manual_seed(0)
        model = network(dtype)
        optimizer = torch.optim.AdamW(model.parameters(), **options)
        state = {"model": model, "optimizer": optimizer, "rng": surefoot.RandomState()}
        with surefoot.Run(folder) as run:
            for step in range(run.resume(state)[1] + 1, steps + 1):
                take_step(model, optimizer)
                run.save(step, state)
        return model.parameters()

    train(tmp_path / "stopped", 2)
    assert all(map(torch.equal, train(tmp_path / "stopped", 4), train(tmp_path / "unbroken", 4)))


def test_a_gradient_scaler_keeps_its_scale(tmp_path):
    scaler = torch.amp.GradScaler(init_scale=8.0)
    scaler.scale(torch.ones(1, device="cuda"))
    scaler.update(64.0)
    save(tmp_path, {"scaler": scaler})
    assert surefoot.load(tmp_path, {"scaler": torch.amp.GradScaler()})["scaler"].get_scale() == 64


def test_a_live_optimizers_moments_stay_where_a_captured_graph_has_them(tmp_path):
    saved, live = (trained(network(), capturable=True) for _ in range(2))
    addresses = [tensor.data_ptr() for tensor in moments(live["optimizer"])]
    save(tmp_path, saved)
    surefoot.load(tmp_path, live)
    assert [tensor.data_ptr() for tensor in moments(live["optimizer"])] == addresses
    assert all(map(torch.equal, moments(live["optimizer"]), moments(saved["optimizer"])))


def test_a_new_optimizer_gets_its_moments_on_the_device_with_no_spare_copy(tmp_path):
    saved, model = trained(network(width=8192)), network(width=8192)
    save(tmp_path, saved)
    optimizer = torch.optim.AdamW(model.parameters())
    torch.cuda.reset_peak_memory_stats()
    surefoot.load(tmp_path, {"model": model, "optimizer": optimizer})
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 100e6
    assert all(map(torch.equal, moments(optimizer), moments(saved["optimizer"])))


def test_a_compiled_model_loads_into_a_plain_one(tmp_path):
    model, plain = network(), network()
    save(tmp_path, {"model": torch.compile(model, backend="eager")})
    surefoot.load(tmp_path, {"model": plain})
    assert all(map(torch.equal, model.parameters(), plain.parameters()))


def test_fsdp2_resumes_on_nccl(tmp_path, monkeypatch):
    from torch.distributed.fsdp import fully_shard

    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    meeting = (tmp_path / "meeting").as_uri()
    torch.distributed.init_process_group("nccl", init_method=meeting, rank=0, world_size=1)
    try:
        saved, live = (trained(fully_shard(network())) for _ in range(2))
        with surefoot.Run(tmp_path / "run", distributed=True) as run:
            run.save(1, saved)
        with surefoot.Run(tmp_path / "run", distributed=True) as run:
            run.resume(live)
        for one, other in zip(saved["model"].parameters(), live["model"].parameters()):
            assert torch.equal(one.full_tensor(), other.full_tensor())
    finally:
        torch.distributed.destroy_process_group()


def test_a_jax_array_may_be_donated_once_save_returns(tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    advance, array = jax.jit(lambda x: x + 1, donate_argnums=0), jax.numpy.zeros(1 << 25)
    with surefoot.Run(tmp_path, keep=None) as run:
        for step in (1, 2, 3):
            run.save(step, {"array": (array := advance(array))})
    for checkpoint in surefoot.checkpoints(tmp_path):
        assert (checkpoint.read("array") == checkpoint.step).all()
    assert surefoot.load(tmp_path, {"array": array})["array"].devices() == array.devices()
