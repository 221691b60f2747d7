"""A load of over 32 MiB verifies in one pass, and fills the live objects in a second."""

import copy
import errno
import gc
import json
import os
import sys

import numpy as np
import pytest
from support import failpoints
from support.runs import data_of, flip, python
from support.states import checkpoint_of
from support.workers import on_threads

import surefoot

torch = pytest.importorskip("torch")


def arrays(seed):
    random = np.random.default_rng(seed)
    large = {f"large{n}": random.random((1500, 1000)) for n in range(3)}
    small = {f"small{n}": random.random(100_000, np.float32) for n in range(50)}
    odd = {"strided": random.random((1000, 1500)).T, "swapped": random.random(10**6).astype(">f8")}
    return {**large, **small, **odd, "empty": np.zeros((0, 3)), "scalar": np.array(seed)}


def assert_equal(state, expected):
    assert [name for name in expected if not np.array_equal(state[name], expected[name])] == []


def test_every_layout_is_filled_where_it_is():
    target = arrays(2)
    before = dict(target)
    checkpoint_of(arrays(1)).load(target)
    assert all(target[name] is array for name, array in before.items())
    assert_equal(target, arrays(1))


@pytest.mark.parametrize("place", [0.01, 0.5, 0.99])
def test_damage_anywhere_leaves_the_target_untouched(place):
    checkpoint, target = checkpoint_of(arrays(1)), arrays(2)
    data = data_of(checkpoint)
    flip(data, int(data.stat().st_size * place))
    with pytest.raises(surefoot.DamagedError) as caught:
        checkpoint.load(target)
    assert "partly" not in str(caught.value)
    assert_equal(target, arrays(2))


@pytest.mark.parametrize("name", ["large1", "small7", "strided"])
def test_damage_between_the_passes_says_that_the_target_is_partly_filled(name, monkeypatch):
    saved = arrays(1)
    checkpoint = checkpoint_of(saved)
    offset = data_of(checkpoint).read_bytes().index(saved[name].tobytes()[:64])

    def check_then_damage(check, *arguments):
        check(*arguments)
        flip(data_of(checkpoint), offset)

    failpoints.intercept("check before loading", check_then_damage, monkeypatch)
    with pytest.raises(surefoot.DamagedError, match="partly filled"):
        checkpoint.load(arrays(2))


def halves(value, names="ab"):
    return {"model": {name: np.full(5_000_000, value, np.float32) for name in names}}


def damage_after_the_first_check(checkpoint, monkeypatch):
    first = [True]

    def check_then_damage(check, *arguments):
        check(*arguments)
        if first and first.pop():
            flip(data := data_of(checkpoint), data.stat().st_size - 100)

    failpoints.intercept("check before loading", check_then_damage, monkeypatch)


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("older", ["ab", "a"])
def test_a_fallback_must_replace_all_that_was_partly_filled(tmp_path, monkeypatch, older, strict):
    with surefoot.Run(tmp_path) as run:
        run.save(1, halves(1, older))
        damage_after_the_first_check(run.save(2, halves(2)).result(), monkeypatch)
    with surefoot.Run(tmp_path) as run:
        if older == "ab":
            state, step = run.resume(halves(0), strict=strict)
            assert step == 1
            assert_equal(state["model"], halves(1)["model"])
        else:
            with pytest.raises(surefoot.DamagedError, match="partly filled"):
                run.resume(halves(0), strict=strict)


def test_a_partly_filled_target_is_never_a_fresh_start(tmp_path, monkeypatch):
    with surefoot.Run(tmp_path) as run:
        checkpoint = run.save(1, halves(1)).result()
    damage_after_the_first_check(checkpoint, monkeypatch)
    # So it stands when a kill has come just after the commit.
    (tmp_path / "checkpoint").unlink()
    open(checkpoint.path + ".pending", "w").close()
    with surefoot.Run(tmp_path) as run, pytest.raises(surefoot.DamagedError, match="partly"):
        run.resume(halves(0))


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("is_over", [True, False])
def test_an_outage_in_the_second_pass(tmp_path, monkeypatch, workers, is_over):
    with surefoot.Run(tmp_path) as run:
        run.save(1, halves(1))
    tries, leases = [], []

    def disconnected(*arguments):
        raise OSError(errno.ENOTCONN, "Transport endpoint is not connected")

    def read_in_an_outage(fill, targets):
        leases.append(len(list(tmp_path.glob(".surefoot/*lease*"))))
        tries.append(reader := fill.__self__)
        if tries[0] is reader and tries.count(reader) == 1:
            failpoints.replace("store: read from the disk", disconnected, monkeypatch)
            failpoints.replace("store: read along", lambda *_: False, monkeypatch)
        elif is_over and tries.count(reader) == 2:
            monkeypatch.undo()
        fill(targets)

    def work(rank):
        with surefoot.Run(tmp_path, distributed=workers > 1, patience=20 if is_over else 1) as run:
            try:
                return run.resume(halves(0))[0]["model"]["b"].min()
            except surefoot.PathError as error:
                monkeypatch.undo()
                return "partly filled" in str(error)

    failpoints.intercept("fill the targets", read_in_an_outage, monkeypatch)
    outcomes = on_threads(workers, work)
    assert outcomes == [np.float32(1) if is_over else True] * workers
    assert {type(each) for each in outcomes} == {np.float32 if is_over else bool}
    assert len(tries) > 1 and all(leases)


def test_a_container_that_copies_what_it_is_given_gets_the_loaded_values():
    class Copying(dict):
        def __setitem__(self, key, value):
            super().__setitem__(key, np.array(value))

    back = checkpoint_of(halves(1)).load({"model": Copying(halves(0)["model"])})
    assert_equal(back["model"], halves(1)["model"])


def test_an_array_that_nothing_fits_is_named():
    with pytest.raises(surefoot.SurefootError, match="'odd'"):
        checkpoint_of({"odd": np.zeros(3)}).load({"odd": np.zeros(3, "i4,O")})


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_that_is_forked_during_a_load_collects_garbage():
    class Forking:
        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            if not (child := os.fork()):
                os._exit(gc.isenabled())
            self.collects = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    assert checkpoint_of([Forking()]).load([Forking()])[0].collects


def test_a_tensor_that_is_given_other_memory_during_a_save_keeps_its_values():
    weight = torch.nn.Parameter(torch.full((8000,), 3.0))

    class Swapping:
        def state_dict(self):
            weight.data = weight.data.clone()
            self.others = [torch.full((8000,), 9.0) for _ in range(20)]
            return {}

        load_state_dict = state_dict

    assert set(checkpoint_of([weight, Swapping()]).load()[0]) == {3}


class Doubling(torch.nn.Linear):
    def _load_from_state_dict(self, state, prefix, *rest):
        state[f"{prefix}weight"] = state[f"{prefix}weight"] * 2
        super()._load_from_state_dict(state, prefix, *rest)


def training(seed, steps):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(*(torch.nn.Linear(1500, 1500) for _ in range(4)))
    model.append(Doubling(1500, 300))
    model[1].weight = model[0].weight
    model[2].weight = torch.nn.Parameter(model[2].weight.detach().T)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(steps):
        model(torch.randn(2, 1500)).sum().backward()
        optimizer.step()
    return {"model": model, "optimizer": optimizer}


@pytest.mark.parametrize("steps", [0, 1])
def test_a_model_and_its_optimizer_get_what_load_state_dict_would_give(steps):
    saved, ours, theirs = training(1, 2), training(2, steps), training(2, steps)
    checkpoint_of(saved).load(ours)
    for name, each in theirs.items():
        each.load_state_dict(saved[name].state_dict())
    same = {"rtol": 0, "atol": 0}
    torch.testing.assert_close(ours["model"].state_dict(), theirs["model"].state_dict(), **same)
    moments = [each["optimizer"].state_dict()["state"] for each in (ours, theirs)]
    torch.testing.assert_close(*moments, **same)
    assert ours["model"][1].weight is ours["model"][0].weight


def tensors_of(optimizer):
    holders = (*optimizer.state.values(), *optimizer.param_groups)
    return [item for each in holders for item in each.values() if torch.is_tensor(item)]


def small_training(seed, steps):
    torch.manual_seed(seed)
    model = torch.nn.Linear(3, 3)
    groups = [{"params": [parameter]} for parameter in model.parameters()]
    optimizer = torch.optim.NAdam(groups, lr=torch.tensor(0.01 * seed))
    for _ in range(steps):
        model(torch.randn(2, 3)).sum().backward()
        optimizer.step()
    return {"model": model, "optimizer": optimizer}


@pytest.mark.parametrize("make", [training, small_training])
def test_an_optimizers_own_tensors_are_filled_as_a_captured_graph_needs(make):
    saved, live = make(1, 2), make(2, 1)
    own = tensors_of(live["optimizer"])
    addresses = [tensor.data_ptr() for tensor in own]
    checkpoint_of(saved).load(live)
    assert [tensor.data_ptr() for tensor in tensors_of(live["optimizer"])] == addresses
    torch.testing.assert_close(own, tensors_of(saved["optimizer"]), rtol=0, atol=0)


def test_an_optimizers_tensors_that_share_memory_get_their_own_values():
    saved, live = small_training(1, 2), small_training(2, 1)
    saved["optimizer"].param_groups[1]["lr"] = torch.tensor(0.5)
    weight, bias = live["optimizer"].state.values()
    weight["exp_avg_sq"], bias["exp_avg"] = weight["exp_avg"], live["model"].bias.detach()
    checkpoint_of(saved).load(live)
    torch.testing.assert_close(live["model"].state_dict(), saved["model"].state_dict())
    torch.testing.assert_close(tensors_of(live["optimizer"]), tensors_of(saved["optimizer"]))


@pytest.mark.parametrize("fault", [surefoot.DamagedError, surefoot.MismatchError])
def test_moments_stay_as_they_were_after_damage_or_a_mismatch(tmp_path, fault):
    live = training(2, 1)
    before = copy.deepcopy(tensors_of(live["optimizer"]))
    with surefoot.Run(tmp_path) as run:
        saved = run.save(1, {**training(1, 2), "last": np.zeros(1000, np.uint8)}).result()
    if fault is surefoot.DamagedError:
        flip(data_of(saved), -1)
    with pytest.raises(fault):
        saved.load({**live, "last": np.zeros(1000 + (fault is surefoot.MismatchError), np.uint8)})
    torch.testing.assert_close(tensors_of(live["optimizer"]), before, rtol=0, atol=0)


MEASURE = """
    import json, re, sys
    import numpy as np, surefoot, torch

    def peak():
        with open("/proc/self/status") as status:
            return int(re.search(r"VmHWM:\\s*(\\d+)", status.read())[1]) * 1024

    model = torch.nn.ParameterList(torch.ones(4096, 4096) for _ in range(3))
    small = [np.ones(100_000, np.float32) for _ in range(400)]
    state = {"model": model, "small": small, "transposed": torch.ones(1000, 40_000).T}
    state["optimizer"] = optimizer = torch.optim.SGD(model.parameters(), lr=0, momentum=0.9)
    for parameter in model:
        optimizer.state[parameter]["momentum_buffer"] = torch.ones_like(parameter)
    before = peak()
    with surefoot.Run(sys.argv[1], background=False) as run:
        run.save(1, state)
        for tensor in (model[2].data, small[-1], state["transposed"]):
            tensor *= 0
        run.resume(state)
    assert model[2].min() == small[-1].min() == state["transposed"][-1].min() == 1
    print(json.dumps(peak() - before))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak memory")
def test_saving_and_resuming_700_mb_takes_under_100_mb_more(tmp_path):
    done = python(MEASURE, tmp_path)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) < 100e6


def test_a_run_whose_state_changes_its_structure_saves_each_as_it_is(tmp_path):
    one, other = np.arange(6, dtype=np.float32), np.arange(6, dtype=np.float32)[::-1]
    states = [
        {"a": one, "b": other},
        {"a": one + 1, "b": other + 1},
        {"b": one, "a": other},
        {"a": one.reshape(2, 3), "b": other},
        {"a": one.astype(np.int32), "b": other},
        {"a": one, "b": other, "c": np.zeros(0)},
        {"a": one + 2, "b": other + 2},
    ]
    with surefoot.Run(tmp_path, keep=None) as run:
        futures = [run.save(step, state) for step, state in enumerate(states)]
    for state, future in zip(states, futures):
        loaded = future.result().load()
        assert [(k, v.dtype) for k, v in loaded.items()] == [(k, v.dtype) for k, v in state.items()]
        assert_equal(loaded, state)
