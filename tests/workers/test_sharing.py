"""Who writes and reads what, and what comes back on another number of workers."""

import collections
import random
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from support.runs import warnings_in
from support.thresholds import set_thresholds
from support.workers import Cut, Replicas, on_threads, spy_on_stores

import surefoot
from surefoot import PerWorker

WHOLE = np.arange(7 * 6 * 5, dtype=np.float32).reshape(7, 6, 5)


def save(path, size, make, step=1, **options):
    def work(rank):
        with surefoot.Run(path, distributed=True, **options) as run:
            return run.save(step, make(rank)).result()

    return on_threads(size, work)


def resume(path, size, make, *given, **options):
    def work(rank):
        with surefoot.Run(path, distributed=True) as run:
            return run.resume(make(rank), *given)[0]

    return on_threads(size, work, **options)


@pytest.mark.parametrize("background", [True, False])
@pytest.mark.parametrize("slice_bytes", [8, 50, 300, 1 << 20])
@pytest.mark.parametrize(
    ("before", "after"), [((4, 0), (2, 0)), ((2, 1), (3, 2)), ((8, 2), (8, 0))]
)
def test_any_sharding_resumes_on_any_other_and_loads_whole(
    tmp_path, monkeypatch, before, after, slice_bytes, background
):
    set_thresholds(monkeypatch, worker_slice_bytes=slice_bytes)
    set_thresholds(monkeypatch, read_batch_bytes=10)
    arrays = {"w": WHOLE, "when": WHOLE.astype(np.int64).astype("M8[s]")}  # One is stored as bytes.

    def cut(rank, size, axis, blank=False):
        return {
            k: Cut(np.zeros_like(a) if blank else a, rank, size, axis) for k, a in arrays.items()
        }

    saved = save(tmp_path, before[0], lambda rank: cut(rank, *before), background=background)
    assert len(set(saved)) == 1
    saved[0].verify()
    np.testing.assert_equal(surefoot.load(tmp_path), arrays)
    for rank, state in enumerate(resume(tmp_path, after[0], lambda r: cut(r, *after, blank=True))):
        for name, expected in cut(rank, *after).items():
            np.testing.assert_array_equal(state[name].value, expected.value)


def test_one_process_s_checkpoint_resumes_sharded(tmp_path):
    save(tmp_path, 1, lambda _: {"w": WHOLE})
    states = resume(tmp_path, 3, lambda rank: {"w": Cut(WHOLE * 0, rank, 3, 1)})
    np.testing.assert_array_equal(np.concatenate([s["w"].value for s in states], 1), WHOLE)


def held_by_each(path):
    return [set(safe_open(file, "np").keys()) for file in sorted(path.glob("*.data-*"))]


def test_replicated_tensors_are_written_once_and_shared_out(tmp_path):
    weights = {f"w{n}": np.full(50_000, n, np.float32) for n in range(12)}
    save(tmp_path, 4, lambda _: Replicas(weights))
    assert list(map(len, held_by_each(tmp_path))) == [3, 3, 3, 3]
    np.testing.assert_equal(surefoot.load(tmp_path), weights)


def test_tied_tensors_are_written_once_whether_replicated_or_compared(tmp_path):
    def state(rank):
        replicated, compared, own = (np.full(50_000, n, np.float32) for n in (1, 2, 3 + rank))
        return {
            "model": Replicas(dict.fromkeys("abc", replicated)),
            "compared": [compared] * 3,
            "own": [own] * 3,
        }

    save(tmp_path, 2, state)
    assert sum(map(len, held_by_each(tmp_path))) == 4
    blank = resume(tmp_path, 2, lambda _: {"own": [np.zeros(50_000, np.float32) for _ in "abc"]})
    np.testing.assert_equal(blank, [{"own": state(rank)["own"]} for rank in range(2)])
    np.testing.assert_equal(surefoot.load(tmp_path)["model"], state(0)["model"].value)


def test_a_worker_reads_little_more_than_its_part(tmp_path, monkeypatch):
    set_thresholds(monkeypatch, worker_slice_bytes=40_000)
    whole = np.random.default_rng(0).random((1200, 250), np.float32)
    save(tmp_path, 2, lambda rank: {"w": Cut(whole, rank, 2)})
    stores = spy_on_stores(monkeypatch)
    states = resume(tmp_path, 7, lambda rank: {"w": Cut(whole * 0, rank, 7)})
    np.testing.assert_array_equal(np.concatenate([state["w"].value for state in states]), whole)
    for rank, store in stores.items():
        read = sum(
            size for verb, name, size in store.requests if verb == "read" and ".data" in name
        )
        assert 0 <= read - states[rank]["w"].value.nbytes < 2 * 40_000 + 4000


def own_state(rank, seed=100):
    return {
        "position": PerWorker({"file": f"part-{rank + seed}", "order": np.arange(3) + rank + seed}),
        "epoch": PerWorker(seed),
        "numpy": np.random.default_rng(seed + rank),
        "python": random.Random(seed + rank),
        "common": np.random.default_rng(seed),
    }


def summary(state):
    position = state["position"].value
    draws = [state[name].random() for name in ("numpy", "python")]
    return position["file"], position["order"].tolist(), draws


@pytest.mark.parametrize(
    ("after", "warning"), [(3, None), (1, "from 1 on saved is not used"), (5, "from 3 on keep")]
)
def test_own_entries_and_generators_go_back_to_their_workers(tmp_path, caplog, after, warning):
    save(tmp_path, 3, own_state)
    for rank, state in enumerate(resume(tmp_path, after, lambda rank: own_state(rank, seed=0))):
        assert summary(state) == summary(own_state(rank, seed=100 if rank < 3 else 0))
        # What was the same on all goes to new workers too.
        assert state["epoch"] == PerWorker(100)
        assert state["common"].random() == np.random.default_rng(100).random()
    messages = warnings_in(caplog)
    assert len(messages) == bool(warning)
    if warning:
        assert warning in messages[0] and "'position', 'numpy', 'python' for 3" in messages[0]


def test_own_entries_outside_a_run(tmp_path):
    save(tmp_path, 2, own_state)
    assert [p["file"] for p in surefoot.load(tmp_path)["position"]] == ["part-100", "part-101"]
    assert summary(surefoot.load(tmp_path, own_state(0, seed=0))) == summary(own_state(0))


def test_one_process_s_own_entries_go_to_all_with_a_warning(tmp_path, caplog):
    save(tmp_path, 1, own_state)
    for state in resume(tmp_path, 2, lambda rank: own_state(rank, seed=0)):
        assert summary(state) == summary(own_state(0))
    (message,) = warnings_in(caplog)
    assert "'numpy'" in message and "Every worker gets the same" in message


def test_own_entries_may_differ_in_shape_and_sit_inside_an_object(tmp_path):
    class Loader:
        def __init__(self, buffered):
            self.buffered = buffered

        def state_dict(self):
            return {"buffered": PerWorker(self.buffered)}

        def load_state_dict(self, state):
            self.buffered = state["buffered"].value

    save(tmp_path, 2, lambda rank: [Loader(np.ones(rank + 1)), PerWorker(PerWorker(np.ones(rank)))])
    states = resume(tmp_path, 2, lambda rank: [Loader(None), PerWorker(PerWorker(None))])
    assert [(len(a.buffered), len(b.value.value)) for a, b in states] == [(1, 0), (2, 1)]


class Sampler:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def last_is(value):
    return np.append(np.zeros(30_000), value)


UNMARKED = {
    "position": lambda n: n,
    "equal but for its type": lambda n: [1, 1.0, True][n % 3],
    "sampler": lambda n: Sampler({"epoch": 1, "at": n}),
    "sampler with other keys": lambda n: Sampler({f"file{n}": n}),
    "sampler that gains a tensor": lambda n: Sampler({"order": np.arange(3) + n} if n else {}),
    "random state": lambda n: random.Random(n).getstate(),
    "queue": lambda n: list(range(n)),
    "set": lambda n: {n},
    "small": lambda n: np.full(3, n),
    "large": last_is,
    "strings": lambda n: np.array([["a", "bc"], ["ab", "c"]][n % 2]),
}


def unmarked(seed):
    return {name: make(seed) for name, make in UNMARKED.items()}


def plain(state):
    return {name: getattr(value, "state", value) for name, value in state.items()}


@pytest.mark.parametrize("background", [True, False])
@pytest.mark.parametrize("held_bytes", [0, 1 << 30])
def test_each_worker_gets_back_what_was_its_own_unmarked(
    tmp_path, monkeypatch, caplog, background, held_bytes
):
    set_thresholds(monkeypatch, one_pass_load_bytes=held_bytes)

    def work(rank):
        with surefoot.Run(tmp_path, distributed=True, background=background) as run:
            for step in (1, 2, 3):  # The workers part only at the last.
                run.save(step, {**unmarked(step + rank * (step == 3)), "own": PerWorker(rank)})

    on_threads(3, work)
    states = resume(tmp_path, 3, lambda _: {**unmarked(0), "own": PerWorker(None)})
    for rank, state in enumerate(states):
        assert state.pop("own").value == rank
        np.testing.assert_equal(plain(state), plain(unmarked(3 + rank)))
        assert type(state["equal but for its type"]) is (int, float, bool)[rank]
    np.testing.assert_equal(surefoot.load(tmp_path), {**plain(unmarked(3)), "own": [0, 1, 2]})
    np.testing.assert_equal(plain(surefoot.load(tmp_path, unmarked(0))), plain(unmarked(3)))
    surefoot.checkpoints(tmp_path)[-1].verify()
    assert warnings_in(caplog) == []


@pytest.mark.parametrize("make", [int, lambda n: [n], lambda n: [[n], np.ones(1)], last_is])
def test_a_state_that_is_no_dict_may_differ(tmp_path, make):
    save(tmp_path, 2, make)
    np.testing.assert_equal(resume(tmp_path, 2, lambda _: make(7)), [make(0), make(1)])
    np.testing.assert_equal(surefoot.load(tmp_path), make(0))
    for error in resume(tmp_path, 3, lambda _: make(7), raising=True):
        assert isinstance(error, surefoot.MismatchError)


def test_what_is_equal_is_stored_once_and_resumes_on_any_number(tmp_path):
    def make(rank):
        order = -1 if rank else 1
        plain = dict([("a", 1), ("b", float("nan")), ("set", set([0, 8][::order]))][::order])
        return {"same": last_is(1), "plain": plain, "but one": last_is(rank == 2)}

    save(tmp_path, 3, make)
    assert held_by_each(tmp_path) == [{"same", "but one"}, set(), {"worker.2:but one"}]
    for state in resume(tmp_path, 4, lambda _: {"same": last_is(0), "plain": {}}):
        np.testing.assert_equal(state, {"same": last_is(1), "plain": make(0)["plain"]})


@pytest.mark.parametrize("after", [1, 3])
def test_an_unmarked_difference_is_a_mismatch_on_another_number(tmp_path, after):
    save(tmp_path, 2, lambda rank: {**unmarked(rank + 1), "w": np.ones(2), "inner": [[rank]]})
    targets = [{**unmarked(0), "w": np.zeros(2), "inner": None} for _ in range(after)]
    for error in resume(tmp_path, after, targets.__getitem__, raising=True):
        assert isinstance(error, surefoot.MismatchError)
        lines = [line for line in str(error).splitlines() if "differs among the 2 workers" in line]
        assert {line.split("'")[1].split("/")[0] for line in lines} == {*UNMARKED, "inner"}
    assert not any(target["w"].any() for target in targets)

    def leniently(rank):
        with surefoot.Run(tmp_path, distributed=True) as run:
            return run.resume({"position": 9, "w": np.zeros(2)}, strict=False)[0]

    np.testing.assert_equal(on_threads(after, leniently), [{"position": 9, "w": [1, 1]}] * after)


@pytest.mark.parametrize("after", [1, 2, 3])
def test_an_unmarked_difference_resumes_into_a_target_that_is_marked(tmp_path, after):
    save(tmp_path, 2, lambda rank: unmarked(rank + 1))
    states = resume(tmp_path, after, lambda _: {k: PerWorker(v) for k, v in unmarked(0).items()})
    for seed, state in zip((1, 2, 0), states):
        values = {name: each.value for name, each in state.items()}
        np.testing.assert_equal(plain(values), plain(unmarked(seed)))


@pytest.mark.parametrize(("after", "expected"), [(2, [1, 2]), (3, [1, 1, 1])])
def test_the_statistics_in_a_bare_state_dict_are_buffers(tmp_path, after, expected):
    def make(value):
        state = collections.OrderedDict({"norm.running_mean": np.full(1, value)})
        state._metadata = {}
        return {"model": state}

    save(tmp_path, 2, lambda rank: make(rank + 1))
    states = resume(tmp_path, after, lambda _: make(0))
    assert [state["model"]["norm.running_mean"][0] for state in states] == expected


def test_shards_that_several_workers_wrote_count_once_if_they_are_equal(tmp_path):
    save(tmp_path, 4, lambda rank: {"w": Cut(WHOLE, rank % 2, 2), "all": Cut(WHOLE, 0, 1)})
    surefoot.checkpoints(tmp_path)[0].verify()
    np.testing.assert_equal(surefoot.load(tmp_path), {"w": WHOLE, "all": WHOLE})


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda rank: {f"stage{rank}": np.ones(3)}, "worker 1 .* other names"),
        (lambda rank: {"w": np.ones(3 + rank)}, "worker 1 .* other names, shapes"),
        (lambda rank: {"w": Cut(WHOLE, rank, 3)}, "parts of 'w' do not make up"),
        (lambda rank: {"w": Cut(WHOLE, 0, 2)}, "parts of 'w' do not make up"),
        (lambda rank: {"w": Cut(WHOLE + rank, 0, 1)}, "parts of 'w' do not make up"),
    ],
)
def test_states_that_do_not_add_up_are_not_committed(tmp_path, make, reason):
    with pytest.raises(surefoot.SaveError, match=reason):
        save(tmp_path, 2, make)
    assert not [*tmp_path.glob("*.index"), *tmp_path.glob("*.data-*")]


@pytest.mark.parametrize(
    ("size", "state", "reason"),
    [
        (1, {"w": Cut(WHOLE, 0, 2)}, "sharded across workers"),
        (2, {"w": PerWorker(Cut(WHOLE, 0, 2))}, "outside any PerWorker"),
        (2, {"worker.1": {"a": np.ones(1)}, "a": PerWorker(np.ones(1))}, "kept for PerWorker"),
    ],
)
def test_what_cannot_be_saved_raises_at_once(tmp_path, size, state, reason):
    with pytest.raises(TypeError, match=reason):
        save(tmp_path, size, lambda _: state)


@pytest.mark.parametrize("form", [lambda c: c, lambda c: c.path, lambda c: Path(c.path).parent])
def test_a_checkpoint_from_elsewhere(tmp_path, form):
    given = form(save(tmp_path / "a", 2, lambda rank: {"n": PerWorker(rank + 5)})[1])
    states = resume(tmp_path / "b", 2, lambda _: {"n": PerWorker(0)}, given)
    assert [state["n"].value for state in states] == [5, 6]


def test_nan_on_one_worker_spares_the_checkpoint_before_it(tmp_path, caplog):
    def work(rank):
        with surefoot.Run(tmp_path, distributed=True, keep=1) as run:
            for step in (1, 2, 3):
                values = np.full((2, 4), float(step))
                values[1] = np.nan if step > 1 else 0  # The second row is worker 1's.
                run.save(step, {"w": Cut(values, rank, 2)})

    on_threads(2, work)
    assert [each.step for each in surefoot.checkpoints(tmp_path)] == [1, 3]
    assert "Step 2 has inf or NaN in 'w'" in caplog.text


def test_a_tensor_that_always_held_nan_spares_nothing_once_it_differs(tmp_path):
    def work(rank):
        with surefoot.Run(tmp_path, distributed=True, keep=1) as run:
            for step in (1, 2, 3):
                run.save(step, {"best": np.array([np.nan, step + rank * (step > 1)])})

    on_threads(2, work)
    assert [each.step for each in surefoot.checkpoints(tmp_path)] == [3]


def test_every_worker_renames_casts_and_takes_what_fits(tmp_path):
    def make(rank):
        return {"old": Cut(WHOLE, rank, 2, 0), "head": np.ones(2), "seen": PerWorker(rank + 1)}

    def work(rank):
        part = Cut(np.zeros(WHOLE.shape), rank, 2, 1)
        state = {"w": part, "head": np.zeros(3), "count": PerWorker(0), "new": PerWorker(rank)}
        with surefoot.Run(tmp_path, distributed=True) as run:
            return run.resume(state, strict=False, rename={"old": "w", "seen": "count"})[0]

    save(tmp_path, 2, make)
    states = on_threads(2, work)
    np.testing.assert_array_equal(np.concatenate([s["w"].value for s in states], 1), WHOLE)
    assert [(s["count"].value, s["new"].value) for s in states] == [(1, 0), (2, 1)]
    assert not any(s["head"].any() for s in states)
