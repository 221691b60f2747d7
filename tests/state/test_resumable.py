"""`Resumable` and `RandomState`: a loop that is cut off and resumed ends as an unbroken one."""

import functools
import itertools
import os
import random
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import loops
from support.forking import having_imported
from support.loops import Killed, Noisy, Rewinding, Staying, Stream, seed_all, train
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils import data as td
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import surefoot
from surefoot import RandomState, Resumable

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.filterwarnings("ignore:.*(fork|lr_scheduler.step|worker processes)")


class Lazy:
    """Draws as it goes, from the global generators and from its own."""

    def __init__(self, length):
        self.length, self.own = length, np.random.default_rng(1)

    def __iter__(self):
        for _ in range(self.length):
            drawn = random.randrange(9) + np.random.randint(9) + self.own.integers(9)
            yield int(drawn) % self.length


class Counting:
    def __init__(self, length):
        self.length, self.passes = length, 0

    def __iter__(self):
        self.passes += 1
        return iter(random.Random(self.passes).sample(range(self.length), self.length))

    def state_dict(self):
        return {"passes": self.passes}

    def load_state_dict(self, state):
        self.passes = state["passes"]


ORDERS = [
    lambda n: {"shuffle": True},
    lambda n: {"shuffle": True, "generator": torch.Generator().manual_seed(3)},
    lambda n: {"sampler": td.DistributedSampler(range(n), num_replicas=2, rank=1)},
    lambda n: {"sampler": td.WeightedRandomSampler(range(1, n + 1), n)},
    lambda n: {"sampler": Lazy(n)},
    lambda n: {"sampler": Counting(n)},
    lambda n: {"batch_sampler": td.BatchSampler(Lazy(n), 3, False), "batch_size": 1},
]


@pytest.mark.parametrize("seed", range(int(os.environ.get("SUREFOOT_LOOPS", "20"))))
def test_a_loop_that_is_killed_at_random_steps_ends_as_an_unbroken_one(tmp_path, seed):
    pick = random.Random(seed)
    kind = [*ORDERS, Stream, Rewinding, Staying][seed % 10]
    length, size = pick.randint(7, 12), pick.choice([None, 2, 3])
    options = {"batch_size": size, "drop_last": bool(size) and pick.random() < 0.5}
    cls = pick.choice([DataLoader, DataLoader, StatefulDataLoader])
    workers, is_persistent = pick.choice([0, 2]), pick.random() < 0.5

    def loader():
        if kind in ORDERS:
            dataset, own, count = Noisy(length), options | kind(length), pick.choice([0, 0, 1, 2])
        else:
            dataset, own, count = kind(length), dict(options), workers
        own["drop_last"] &= "batch_sampler" not in own
        return cls(dataset, num_workers=count, persistent_workers=is_persistent and count, **own)

    # Such a dataset cannot tell a pass that was left from one that was paused.
    limit = None if kind is Staying else pick.choice([None, None, 2])
    loop = functools.partial(train, make_loader=loader, limit=limit, background=pick.random() < 0.5)
    unbroken = loop(tmp_path / "unbroken", every=1000)
    loop = functools.partial(loop, tmp_path / "killed", every=pick.choice([1, 1, 2]))
    for step in sorted(pick.sample(range(1, unbroken[0]), 3)):
        # Once there is a checkpoint, the script's own seed must no longer matter.
        assert loop(dies_at=step, seed=step if list(tmp_path.glob("killed/*.index")) else 0) is None
    assert loop(seed=99) == unbroken


def resumed(tmp_path, data, loader, **options):
    with surefoot.Run(tmp_path / "run") as run:
        run.save(1, {"data": data, "rng": RandomState()})
        return run.resume({"data": Resumable(loader), "rng": RandomState()}, **options)[0]["data"]


def advanced(loader, count):
    """It is in mid-pass for as long as the iterator is kept."""
    data = Resumable(loader)
    batches = iter(data)
    for _ in range(count):
        next(batches)
    return data, batches


def values(batches):
    return [batch.tolist() for batch in batches]


class Batching(DataLoader):
    """Iterates in its own way, and keeps its own position."""

    def __iter__(self):
        return (sample[None] for sample in self.dataset)

    def state_dict(self):
        return self.dataset.state_dict()

    def load_state_dict(self, state):
        self.dataset.load_state_dict(state)


@pytest.mark.parametrize(
    ("cls", "kind", "workers"),
    [
        (DataLoader, Noisy, 2),
        (DataLoader, Rewinding, 0),
        (StatefulDataLoader, Rewinding, 2),
        (Batching, Rewinding, 0),
    ],
)
def test_no_skipped_sample_is_loaded(tmp_path, cls, kind, workers):
    data, batches = advanced(cls(kind(12), num_workers=workers), 3)
    again = resumed(tmp_path, data, cls(kind(12, tmp_path / "log"), num_workers=workers))
    rest = values(batches)
    assert rest and values(again) == rest
    assert len((tmp_path / "log").read_text()) == len(rest)


def test_draws_differ_between_batches_passes_libraries_and_ranks_and_leave_the_loops_alone():
    class Draws(Noisy):
        def __getitem__(self, index):
            return torch.tensor([random.random(), np.random.rand(), torch.rand(()).item()])

    drawn = []
    for rank in range(2):
        seed_all(0)
        data = Resumable(DataLoader(Draws(8), sampler=td.DistributedSampler(range(8), 2, rank)))
        drawn += data
        before = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[2]
        drawn += data
        assert before == (
            torch.get_rng_state().tolist(),
            random.getstate(),
            np.random.get_state()[2],
        )
    assert len(torch.cat(drawn).unique()) == 2 * 2 * 4 * 3


@pytest.mark.parametrize("order", ORDERS[:3])
def test_each_pass_has_another_order(order):
    data = Resumable(DataLoader(range(40), 4, **order(40)))
    first, second = (torch.cat(list(data)).tolist() for _ in range(2))
    assert first != second and len(set(first)) == len(set(second)) == 4 * len(data)
    assert data.epoch == 2 and data.dataset == range(40)


def test_break_ends_a_pass_unless_the_script_was_told_to_stop(tmp_path):
    data = Resumable(DataLoader(range(4)))
    assert values(itertools.islice(data, 2)) == [[0], [1]] and data.epoch == 1
    with surefoot.Run(tmp_path / "stopping") as run:
        for batch in data:
            if run.stop_requested:
                break
            if batch == 1:
                signal.raise_signal(signal.SIGTERM)
    again = resumed(tmp_path, data, DataLoader(range(4)))
    assert again.epoch == 1 and values(again) == [[3]]


def test_a_resume_inside_the_loop_takes_the_data_back_too(tmp_path):
    data, seen = Resumable(DataLoader(range(4), None)), []
    with surefoot.Run(tmp_path) as run:
        for number in data:
            seen.append(number)
            if seen == [0]:
                run.save(1, {"data": data})
            if seen == [0, 1, 2]:
                run.resume({"data": data})
    assert seen == [0, 1, 2, 1, 2, 3] and data.epoch == 1


def mark_dataset(number):
    td.get_worker_info().dataset.length = os.getpid()


class Marked(Noisy):
    def __getitem__(self, index):
        return self.length


def test_persistent_workers_stay_and_worker_init_fn_finds_the_scripts_dataset():
    options = {"num_workers": 1, "persistent_workers": True, "worker_init_fn": mark_dataset}
    data = Resumable(DataLoader(Marked(2), None, **options))
    (pid,) = {*data, *data}
    assert pid not in (2, os.getpid())


@pytest.mark.parametrize("kind", [Noisy, Rewinding])
def test_workers_that_are_spawned_go_on_as_forked_ones_would(tmp_path, kind):
    data, batches = advanced(DataLoader(kind(8), num_workers=1), 2)
    spawning = DataLoader(kind(8), num_workers=1, multiprocessing_context="spawn")
    assert values(resumed(tmp_path, data, spawning)) == values(batches)


def test_two_ranks_resume_exactly_and_refuse_what_one_saved(tmp_path):
    with surefoot.Run(tmp_path / "alone") as run:
        run.save(1, {"data": Resumable(DataLoader(Noisy(16), 2)), "rng": RandomState()})
    example = [ROOT / "examples/torchrun_fsdp.py", "--folder"]
    modules = "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor"
    with having_imported(*modules, GLOO_SOCKET_IFNAME="lo") as launch:
        launch([[loops.__file__, tmp_path, rank] for rank in range(2)])
        for folder, steps in (("a", 6), ("b", 3), ("b", 6)):
            with socket.create_server(("127.0.0.1", 0)) as server:
                address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1])}
            ranks = [{**address, "WORLD_SIZE": "2", "RANK": rank} for rank in "01"]
            output = launch([[*example, tmp_path / folder, "--steps", steps]] * 2, ranks)
    assert "start after step 3" in output
    np.testing.assert_equal(*(surefoot.load(tmp_path / name)["model"] for name in "ab"))


@pytest.mark.parametrize(
    ("before", "after", "words"),
    [
        (DataLoader(range(8)), DataLoader(range(9)), "length was 8 and is 9"),
        (DataLoader(range(8)), DataLoader(range(8), 2), "batch_size was 1 and is 2"),
        (DataLoader(Stream(8)), DataLoader(Stream(8), num_workers=1), "num_workers was 0 and is 1"),
        (
            DataLoader(range(8), sampler=td.DistributedSampler(range(8), 2, 0)),
            DataLoader(range(8), sampler=td.DistributedSampler(range(8), 4, 0)),
            "ranks was 2 and is 4",
        ),
    ],
)
def test_other_data_is_a_mismatch_with_a_way_on(tmp_path, before, after, words):
    data, _batches = advanced(before, 2)
    with pytest.raises(surefoot.MismatchError, match=f"{words}.*strict=False.*epoch = 0"):
        resumed(tmp_path, data, after)
    assert len(list(resumed(tmp_path / "lenient", data, after, strict=False))) == len(list(after))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (DataLoader(range(99), 9), DataLoader(range(99), 9, shuffle=True)),
        (DataLoader(Stream(8)), DataLoader(Stream(2))),
    ],
)
def test_batches_to_skip_that_are_not_those_done_are_a_mismatch_with_a_way_on(
    tmp_path, before, after
):
    data, _batches = advanced(before, 3)
    again = resumed(tmp_path, data, after)
    with pytest.raises(surefoot.MismatchError, match="epoch = 0"):
        list(again)
    again.epoch = 0
    assert len(list(again)) == len(list(after))


def test_what_cannot_resume_is_refused_at_once(tmp_path):
    for loader, words in [
        (DataLoader(range(4), num_workers=1, in_order=False), "Pass in_order=True"),
        (Batching(range(4)), "plain DataLoader"),
        (range(4), "takes a PyTorch DataLoader"),
    ]:
        with pytest.raises(surefoot.SurefootError, match=words):
            Resumable(loader)
    with surefoot.Run(tmp_path) as run, pytest.raises(TypeError, match=r"'data'.*Resumable"):
        run.save(1, {"data": DataLoader(range(4))})


@pytest.mark.parametrize("target", [torch.default_generator, torch.Generator()])
def test_a_devices_generator_is_no_mismatch_without_that_device(tmp_path, target):
    saved = {"cpu": torch.get_rng_state(), "cuda": torch.zeros(16, dtype=torch.uint8)}
    with surefoot.Run(tmp_path) as run:
        run.save(1, {"rng": saved})
        drawn = torch.rand(3)
        run.resume({"rng": target})
    assert torch.equal(torch.rand(3, generator=target), drawn)


def test_random_state_goes_to_and_from_a_process_without_pytorch(tmp_path):
    with surefoot.Run(tmp_path) as run:
        run.save(1, {"rng": RandomState()})
    drawn = f"{random.random()} {np.random.rand()} False\n"
    code = """if True:
        import random, sys, numpy, surefoot
        with surefoot.Run(sys.argv[1]) as run:
            run.save(2, run.resume({"rng": surefoot.RandomState()})[0])
        print(random.random(), numpy.random.rand(), "torch" in sys.modules)"""
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True) == drawn
    surefoot.load(tmp_path, {"rng": RandomState()})
    assert drawn.startswith(f"{random.random()} ")


def test_the_manuals_loop_resumes_exactly(tmp_path, monkeypatch):
    page = (ROOT / "docs/guide/resume-exactly.md").read_text("utf-8")
    code = re.search(r"(?s)```python\n(.*?)```", page)[1]

    def run(folder, dies_at=None):
        (tmp_path / folder).mkdir(exist_ok=True)
        monkeypatch.chdir(tmp_path / folder)
        seed_all(0)
        names, steps = {}, itertools.count(1)

        def count(*_):
            if next(steps) == dies_at:
                raise Killed

        with register_optimizer_step_post_hook(count):
            exec(code, names)
        return next(steps), values(names["model"].parameters())

    all_steps, unbroken = run("unbroken")
    with pytest.raises(Killed):
        run("killed", dies_at=70)
    steps, weights = run("killed")
    assert weights == unbroken and steps == all_steps - 50
