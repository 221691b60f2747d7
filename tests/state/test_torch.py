import contextlib
import copy
import threading
import time

import numpy as np
import pytest
from support.states import (
    Holder,
    Snapshots,
    checkpoint_of,
    chunks_of,
    gather,
    mismatch,
    round_trip,
    save,
    snapshot_of,
    uncopied,
)
from support.thresholds import set_thresholds

import surefoot

torch = pytest.importorskip("torch")
nn, optim, schedules = torch.nn, torch.optim, torch.optim.lr_scheduler

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


def network(seed, width=4):
    torch.manual_seed(seed)
    layers = nn.Linear(3, width), nn.BatchNorm1d(width), nn.Dropout(0.3), nn.Linear(width, 1)
    return nn.Sequential(*layers)


def train(state, steps):
    model, optimizer = state["model"], state["optimizer"]
    for _ in range(steps):
        batch = torch.randn(8, 3).to(next(model.parameters()))

        def loss(batch=batch):
            optimizer.zero_grad()
            value = model(batch).square().mean()
            value.backward()
            return value.detach()

        value = optimizer.step(loss)
        if schedule := state.get("schedule"):
            schedule.step(*[value] * isinstance(schedule, schedules.ReduceLROnPlateau))


def assert_equal(a, b):
    torch.testing.assert_close(a.state_dict(), b.state_dict(), rtol=0, atol=0)


def assert_resumes_exactly(make):
    first = make(0)
    train(first, 3)
    stored = save({**first, "rng": torch.default_generator})
    train(first, 4)
    second = make(1)
    stored.load({**second, "rng": torch.default_generator})
    train(second, 4)
    assert_equal(first["model"], second["model"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "name", ["Adam", "AdamW", "NAdam", "ASGD", "Adafactor", "Adagrad", "RMSprop", "Rprop", "LBFGS"]
)
def test_a_fresh_optimizer_resumes_exactly(name, dtype):
    def make(seed):
        model = network(seed).to(dtype)
        options = {"max_iter": 2} if name == "LBFGS" else {}
        optimizer = getattr(optim, name)(model.parameters(), lr=0.05, **options)
        return {"optimizer": optimizer, "model": model}

    assert_resumes_exactly(make)


SCHEDULES = {
    "LambdaLR": lambda o: schedules.LambdaLR(o, lambda step: 0.9**step),
    "MultiplicativeLR": lambda o: schedules.MultiplicativeLR(o, lambda step: 0.9),
    "StepLR": lambda o: schedules.StepLR(o, 2),
    "MultiStepLR": lambda o: schedules.MultiStepLR(o, [2, 5, 5]),
    "ConstantLR": schedules.ConstantLR,
    "LinearLR": schedules.LinearLR,
    "ExponentialLR": lambda o: schedules.ExponentialLR(o, 0.9),
    "PolynomialLR": schedules.PolynomialLR,
    "CosineAnnealingLR": lambda o: schedules.CosineAnnealingLR(o, 9),
    "WarmRestarts": lambda o: schedules.CosineAnnealingWarmRestarts(o, 2, 2),
    "CyclicLR": lambda o: schedules.CyclicLR(o, 0.01, 0.1, 2),
    "OneCycleLR": lambda o: schedules.OneCycleLR(o, 0.1, 10),
    "Plateau": lambda o: schedules.ReduceLROnPlateau(o, patience=1),
    "SWALR": lambda o: optim.swa_utils.SWALR(o, 0.01),
    "Chained": lambda o: schedules.ChainedScheduler(
        [schedules.StepLR(o, 2), schedules.LinearLR(o)]
    ),
    "Sequential": lambda o: schedules.SequentialLR(
        o, [schedules.LinearLR(o), schedules.StepLR(o, 2)], [4]
    ),
}


@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.parametrize("rate", [float, torch.tensor])
def test_every_scheduler_resumes_exactly(name, rate):
    def make(seed):
        model = network(seed)
        optimizer = optim.SGD(model.parameters(), lr=rate(0.1), momentum=0.9)
        return {"model": model, "optimizer": optimizer, "schedule": SCHEDULES[name](optimizer)}

    assert_resumes_exactly(make)


def test_an_optimizer_is_checked_against_its_parameters():
    model = network(0)
    state = {"model": model, "optimizer": optim.Adam(model.parameters())}
    train(state, 1)
    wider = {"optimizer": optim.Adam(network(0, 5).parameters())}
    assert "parameter 0 was float32[4, 3], but the target's is float32[5, 3]" in mismatch(
        save(state), wider
    )
    bare = save({"optimizer": state["optimizer"].state_dict()})
    assert "saved exp_avg float32[4, 3], but parameter 0 is float32[5, 3]" in mismatch(bare, wider)
    fewer = {"optimizer": optim.Adam(model[0].parameters())}
    assert "groups of [6] parameters" in mismatch(save(state), fewer)
    other = {"optimizer": optim.SGD(model.parameters())}
    assert "optimizer.Adam, but the target is a torch.optimizer.SGD" in mismatch(save(state), other)
    assert "not the state of" in mismatch(save({"optimizer": {"a": 1}}), other)
    assert list(round_trip({"a": state}, {"a": {"model": model}})["a"]) == ["model"]


def trained_layers(names="abc", order="abc", kind=optim.Adam, named=False, **options):
    """Layers of one shape, so that only their names tell their moments apart."""
    model = nn.ModuleDict({name: nn.Linear(2, 2, bias=False) for name in names})
    groups = [
        {"params": [(name, model[name].weight) if named else model[name].weight for name in group]}
        for group in order.split()
    ]
    return {"optimizer": kind(groups, **options), "model": model}


def stepped(state):
    for name, layer in state["model"].items():
        layer.weight.grad = torch.full((2, 2), float(ord(name)))
    state["optimizer"].step(lambda: 1.0)
    return state


def moments(state):
    own = state["optimizer"].state
    return {name: own[layer.weight]["exp_avg"].tolist() for name, layer in state["model"].items()}


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("names", ["abc", "bca"])
@pytest.mark.parametrize("is_used", [False, True])
def test_moments_follow_the_names_of_their_parameters(names, strict, is_used):
    saved, target = stepped(stepped(trained_layers())), trained_layers(names, "bca")
    target = stepped(target) if is_used else target
    renamed = {"optimizer": target["optimizer"], "net": target["model"]}
    checkpoint_of(saved).load(renamed, strict=strict, rename={"model": "net"})
    assert moments(target) == moments(saved)


def test_moments_follow_parameters_that_are_in_no_module():
    def bare(state):
        return {**state, "model": dict(state["model"].named_parameters())}

    saved, target = stepped(trained_layers()), trained_layers(order="cab")
    round_trip(bare(saved), bare(target))
    assert moments(target) == moments(saved)


def test_moments_go_by_position_where_the_target_has_only_a_view_of_the_model():
    saved, target = stepped(trained_layers()), trained_layers()
    round_trip(saved, {**target, "model": target["model"].state_dict()})
    assert moments(target) == moments(saved)


def test_moments_follow_the_names_that_an_optimizer_was_given():
    saved, target = stepped(trained_layers(named=True)), trained_layers(order="cab", named=True)
    round_trip(saved["optimizer"].state_dict(), target["optimizer"])
    assert moments(target) == moments(saved)
    assert target["optimizer"].param_groups[0]["param_names"] == list("cab")


@pytest.mark.parametrize(
    ("saved", "target", "kind", "words"),
    [
        ("ab", "ac", optim.Adam, "group 0 was saved for other parameters"),
        ("a b", "b a", optim.Adam, "group 0 was saved for other parameters"),
        ("abc", "cab", optim.LBFGS, "another order"),
    ],
)
def test_moments_that_cannot_follow_are_refused(saved, target, kind, words):
    stored = save(trained_layers(order=saved, kind=kind))
    assert words in mismatch(stored, trained_layers(order=target, kind=kind))


@pytest.mark.parametrize("kinds", [(optim.Adam, optim.AdamW), (optim.AdamW, optim.Adam)])
def test_a_bare_state_of_a_related_optimizer_is_refused(kinds):
    saved, target = (trained_layers(kind=kind)["optimizer"] for kind in kinds)
    assert "decayed weights in another way" in mismatch(save(saved.state_dict()), target)


def test_a_state_that_does_not_say_how_it_decayed_leaves_that_to_the_target():
    saved = trained_layers(kind=optim.AdamW)["optimizer"].state_dict()
    del saved["param_groups"][0]["decoupled_weight_decay"]
    target = round_trip(saved, trained_layers(decoupled_weight_decay=True)["optimizer"])
    assert target.param_groups[0]["decoupled_weight_decay"]


def test_moments_keep_their_precision():
    weight = nn.Parameter(torch.ones(1).bfloat16())
    saved = optim.SGD([weight], momentum=0.9)
    saved.state[weight]["momentum_buffer"] = torch.tensor([1 + 2**-20])
    loaded = round_trip(saved, optim.SGD([weight], momentum=0.9))
    assert loaded.state[weight]["momentum_buffer"].item() == 1 + 2**-20


def test_modules_are_named_and_matched_strictly():
    stored = save({"model": nn.ModuleDict({"fc": nn.Linear(2, 3)})})
    assert list(stored.tensors) == ["model/fc.weight", "model/fc.bias"]
    message = mismatch(stored, {"model": nn.ModuleDict({"fc": nn.Linear(2, 4, bias=False)})})
    assert "'model/fc.weight': saved float32[3, 2]" in message and "'model/fc.bias'" in message
    assert "not in the target" in mismatch(stored, {"model": nn.ReLU()})
    meta = nn.ModuleDict({"fc": nn.Linear(2, 3, device="meta")})
    assert "meta device" in mismatch(stored, {"model": meta})


def test_metadata_survives():
    model = network(0)
    assert round_trip(model)._metadata == model.state_dict()._metadata
    model[1]._version = 7
    target, seen = network(1), []
    target[1].register_load_state_dict_pre_hook(lambda *args: seen.append(args[3]["version"]))
    round_trip(model, target)
    assert seen == [7]


def test_wrappers_leave_no_trace(tmp_path):
    plain = network(0)
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        inner = network(1)
        inner[1] = torch.compile(inner[1], backend="eager")
        wrapped = torch.compile(nn.parallel.DistributedDataParallel(inner), backend="eager")
        round_trip(plain, wrapped)
        assert_equal(round_trip(wrapped, network(2)), plain)
    finally:
        torch.distributed.destroy_process_group()


def test_a_lazy_module_loads_but_does_not_save():
    lazy, trained = nn.LazyLinear(2), nn.Linear(3, 2)
    with pytest.raises(TypeError, match=r"'m/weight'.*one batch"):
        checkpoint_of({"m": lazy})
    optimizer = optim.Adam(lazy.parameters())
    round_trip([optim.Adam(trained.parameters()), trained], [optimizer, lazy])
    assert_equal(lazy, trained)


def test_tied_weights_stay_tied():
    def tied():
        model = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3))
        model[1].weight = model[0].weight
        return model

    saved, target = tied(), tied()
    assert_equal(round_trip(saved, target), saved)
    assert target[1].weight is target[0].weight


def test_extra_state_and_quantized_modules():
    class Extra(nn.Module):
        extra = None

        def get_extra_state(self):
            return self.extra

        def set_extra_state(self, extra):
            self.extra = extra

    saved = Extra()
    saved.extra = [torch.float16, torch.device("cuda:1"), torch.Size([2]), torch.ones(2)]
    assert repr(round_trip(saved, Extra()).extra) == repr(saved.extra)
    assert round_trip(saved)["_extra_state"][:3] == ["float16", "cuda:1", (2,)]

    quantization, batch = torch.ao.quantization, torch.ones(2, 3)
    for config in (quantization.default_dynamic_qconfig, quantization.per_channel_dynamic_qconfig):
        a, b = (
            quantization.quantize_dynamic(network(s).eval(), {nn.Linear: config}) for s in (0, 1)
        )
        assert torch.equal(round_trip(a, b)(batch), a(batch))
    a, b = (quantization.default_per_channel_weight_fake_quant() for _ in range(2))
    a(torch.randn(4, 3))
    assert_equal(round_trip(a, b), a)


@pytest.mark.parametrize("convert", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr])
def test_sparse_tensors(convert):
    stored = save({"s": convert(torch.eye(3))})
    assert "float32[2, 2]" in mismatch(stored, {"s": convert(torch.zeros(2, 2))})
    for target in (None, convert(torch.zeros(3, 3))):
        assert torch.equal(stored.load({"s": target})["s"].to_dense(), torch.eye(3))


def test_grad_scaler():
    saved = torch.amp.GradScaler("cpu", init_scale=8.0)
    assert round_trip(saved, torch.amp.GradScaler("cpu")).get_scale() == 8
    disabled = torch.amp.GradScaler("cpu", enabled=False)
    assert "disabled" in mismatch(save(disabled), saved)


def test_rng_state_as_a_tensor():
    stored = checkpoint_of({"rng": torch.get_rng_state()})
    expected = torch.rand(3)
    torch.set_rng_state(stored.load({"rng": torch.get_rng_state()})["rng"])
    assert torch.equal(torch.rand(3), expected)


def test_an_object_that_grew_gets_tensors_back():
    loaded = round_trip(Holder(shadow={"w": torch.ones(2).bfloat16()}), Holder(shadow={}))
    torch.testing.assert_close(loaded.state, {"shadow": {"w": torch.ones(2).bfloat16()}})


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "name", ["bool", "int64", "bfloat16", "float8_e4m3fn", "float8_e8m0fnu", "complex32", "cdouble"]
)
def test_every_type_and_layout(name, device, monkeypatch):
    set_thresholds(monkeypatch, array_block_bytes=10)
    grid = torch.arange(1.0, 25).reshape(2, 3, 4).to(getattr(torch, name)).to(device)
    for tensor in (grid, grid.permute(2, 0, 1), grid[1, :, 2], grid[1, 1, 1], grid[:, :0]):
        for captured in (uncopied(tensor), snapshot_of(tensor)):
            target = torch.zeros(tensor.shape, dtype=tensor.dtype, device=device)
            assert save(captured).load(target) is target
            assert torch.equal(target.cpu().to(torch.cdouble), tensor.cpu().to(torch.cdouble))


def test_views_leaves_and_numpy():
    z = torch.tensor([1 + 2j])
    loaded = round_trip([z.conj(), z.conj().imag, torch.tensor([1.5]).bfloat16(), z.expand(2)])
    assert [array.tolist() for array in loaded] == [[1 - 2j], [-2], [1.5], [1 + 2j] * 2]
    assert loaded[2].dtype.name == "bfloat16"

    leaf = torch.zeros(2, requires_grad=True)
    with torch.inference_mode():
        inferred = torch.zeros(2)
    targets = round_trip([np.ones(2, "f4")] * 3, [leaf, inferred, torch.zeros(1).expand(2)])
    assert [t.tolist() for t in (leaf, inferred, targets[2])] == [[1, 1]] * 3
    assert leaf.is_leaf and leaf.requires_grad and round_trip(leaf).tolist() == [1, 1]


def test_a_tensor_is_viewed_and_can_still_be_resized():
    tensor = torch.ones(4)
    assert next(chunks_of(tensor)).ctypes.data == tensor.data_ptr()
    assert tensor.resize_(1000).shape == (1000,)


def test_unsupported_tensors():
    nested = torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged)
    for tensor in (torch.ones(1, device="meta"), nested):
        with pytest.raises(TypeError, match="'t'"):
            checkpoint_of({"t": tensor})


def test_cuda_copies_on_a_simulated_stream(monkeypatch):
    """A copy that does not block lands only when its stream is synchronized."""
    current, pins, queue, synchronized = threading.local(), [], [], []
    real_copy, real_empty = torch.Tensor.copy_, torch.empty

    class Stream:
        device = "cuda:3"

        def synchronize(self):
            synchronized.append(len(queue))
            while queue:
                real_copy(*queue.pop())

    stream = Stream()

    @contextlib.contextmanager
    def select(device):
        current.device = device
        yield
        current.device = None

    @contextlib.contextmanager
    def use(chosen):
        assert current.device == chosen.device, "leaving the block would make a context on GPU 0"
        current.stream = chosen
        yield
        current.stream = None

    def queued_copy(host, block, non_blocking):
        assert non_blocking and current.stream is stream
        queue.append((host, block))

    def empty(size, pin_memory, **options):
        pins.append(pin_memory)
        return real_empty(size, **options).zero_()

    state = {"a": torch.arange(6.0).reshape(2, 3).T, "b": torch.tensor(2).bfloat16()}
    expected = save(state).arrays
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(torch.Tensor, "copy_", queued_copy)
    monkeypatch.setattr(torch, "empty", empty)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    monkeypatch.setattr(torch.cuda, "stream", use)
    monkeypatch.setattr(torch.cuda, "device", select)
    monkeypatch.setattr(torch._C, "_host_emptyCache", lambda: pins.pop(), raising=False)
    snapshots = Snapshots()
    snapshots.take(np.ones(100))
    for captured in (uncopied(state), *(snapshots.take(state) for _ in range(2))):
        assert repr(save(captured).arrays) == repr(expected)
    assert (pins, synchronized) == ([True], [2, 2])
    snapshots.release()
    assert pins == [True], "a snapshot still has the buffer"
    del captured
    assert pins == []


@pytest.fixture
def simulated_cuda(monkeypatch):
    """Every tensor claims to be on a GPU. Gives the waits, pinned sizes and copies, in order."""
    events, current = [], threading.local()
    real_empty, real_copy = torch.empty, torch.Tensor.copy_

    class Stream:
        def __init__(self, device=None):
            self.device, self.thread = device, threading.get_ident()

        def synchronize(self):
            events.append(("wait", self))

    @contextlib.contextmanager
    def use(stream):
        current.stream = stream
        yield
        current.stream = None

    def empty(size, pin_memory=False, **options):
        events.extend([("pin", size)] * pin_memory)
        return real_empty(size, **options)

    def copy_(target, source, non_blocking=False):
        is_own = current.stream is not callers and current.stream.thread == threading.get_ident()
        events.append(("copy", "own" if is_own and not non_blocking else "caller's"))
        return real_copy(target, source)

    callers = Stream()
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(torch.Tensor, "copy_", copy_)
    monkeypatch.setattr(torch, "empty", empty)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: callers)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: events.append(("wait", "device")))
    monkeypatch.setattr(torch.cuda, "Stream", Stream)
    monkeypatch.setattr(torch.cuda, "stream", use)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch._C, "_host_emptyCache", lambda: None, raising=False)
    return events


def test_each_thread_waits_and_then_copies_on_its_own_simulated_stream(tmp_path, simulated_cuda):
    def assert_used_well():
        assert simulated_cuda[0][0] == "wait"
        assert {how for event, how in simulated_cuda if event == "copy"} == {"own"}
        assert 0 < max(size for event, size in simulated_cuda if event == "pin") <= 16 << 20
        simulated_cuda.clear()

    state = {"w": torch.randn(9_000_001), "b": torch.randn(1000, 1001).bfloat16()}
    target = {"w": nn.Parameter(torch.zeros(9_000_001))}
    with torch.inference_mode():
        target["b"] = torch.zeros_like(state["b"])
    with surefoot.Run(tmp_path, background=False) as run:
        run.save(1, state)
    assert_used_well()
    surefoot.load(tmp_path, target)
    assert_used_well()
    assert all(map(torch.equal, state.values(), target.values()))


def test_a_simulated_snapshot_pins_what_it_needs_and_pins_it_once(tmp_path, simulated_cuda):
    state = [torch.randn(size) for size in (1 << 24, 300_000, 7)]
    with surefoot.Run(tmp_path) as run:
        for step in (1, 2):
            run.save(step, state).result()
    # PyTorch rounds each allocation up to a power of two.
    pinned = sum(1 << (n - 1).bit_length() for event, n in simulated_cuda if event == "pin")
    assert 1 <= pinned / sum(tensor.nbytes for tensor in state) < 1.02
    assert all(map(np.array_equal, surefoot.load(tmp_path), [each.numpy() for each in state]))


def test_tensors_on_a_simulated_mps_device_are_copied_by_one_thread(monkeypatch):
    threads, to_host = set(), torch.Tensor.cpu

    def cpu(tensor):
        threads.add(threading.get_ident())
        time.sleep(0.01)
        return to_host(tensor)

    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(torch.Tensor, "cpu", cpu)
    snapshot_of([torch.ones(100_000) for _ in range(20)])
    assert len(threads) == 1


@needs_gpu
def test_a_cuda_snapshot_waits_for_its_stream_and_is_pinned():
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.zeros(8_000_000, device="cuda")
        for _ in range(200):
            tensor += 1
        source = snapshot_of(tensor).tensors["value"]
        tensor.zero_()
    assert (gather(source) == 200).all()
    assert torch.from_numpy(next(source.chunks())).is_pinned()


@needs_gpu
def test_training_on_cuda_resumes():
    first, second = (network(seed).cuda() for seed in (0, 1))
    state = {"model": first, "optimizer": optim.Adam(first.parameters())}
    train(state, 2)
    moments = copy.deepcopy(state["optimizer"].state_dict()["state"])
    target = round_trip(state, {"model": second, "optimizer": optim.Adam(second.parameters())})
    assert_equal(first, second)
    torch.testing.assert_close(target["optimizer"].state_dict()["state"], moments, rtol=0, atol=0)


def test_copied_chunks_are_bounded():
    z = torch.zeros(3_000_000, dtype=torch.cfloat)
    for tensor in (z.conj(), z.view(2, -1).T, torch.zeros(1).expand(2, 6_000_000)):
        sizes = [chunk.size for chunk in chunks_of(tensor)]
        assert sum(sizes) == tensor.nbytes and max(sizes) <= 16 << 20
