"""A training loop over any loader, which can be cut off. `python loops.py FOLDER` is one rank."""

import contextlib
import random
import sys
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, get_worker_info

import surefoot


class Killed(Exception):
    pass


def noise():
    return torch.rand(2) + random.random() + np.random.rand()


class Noisy:
    def __init__(self, length, log=None):
        self.length, self.log = length, log

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if self.log:
            with open(self.log, "a") as log:
                log.write(".")
        return (noise() + index) / self.length


class Stream(IterableDataset):
    """Worker 0's share is the shortest, so that workers end at different times."""

    def __init__(self, length, log=None):
        self.samples = Noisy(length, log)

    def share(self):
        info = get_worker_info()
        return range(self.samples.length // 2 + 3 * (info.id if info else 0))

    def __iter__(self):
        return (self.samples[index] for index in self.share())


class Rewinding(Stream):
    """As torchdata's manual has it: its state goes back to the start at the end of a pass."""

    taken = passes = 0

    def __iter__(self):
        for index in self.share()[self.taken :]:
            self.taken += 1
            yield self.samples[index] + self.passes
        self.taken, self.passes = 0, self.passes + 1

    def state_dict(self):
        return {"taken": self.taken, "passes": self.passes}

    def load_state_dict(self, state):
        vars(self).update(state)


class Staying(Stream):
    """Its state stays at the end of a pass, and a loaded one applies to the next pass only."""

    taken = start = 0

    def __iter__(self):
        self.taken, self.start = self.start, 0
        for index in self.share()[self.taken :]:
            self.taken += 1
            yield self.samples[index]

    def state_dict(self):
        return {"taken": self.taken}

    def load_state_dict(self, state):
        self.start = state["taken"]


def seed_all(seed):
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def train(folder, make_loader, *, seed=0, dies_at=None, every=1, limit=None, **options):
    """The steps and weights after three passes, or None if it died. `limit` cuts each pass."""
    seed_all(seed)
    layers = torch.nn.Linear(2, 8), torch.nn.Dropout(0.5), torch.nn.Linear(8, 1)
    model = torch.nn.Sequential(*layers)
    if options.get("distributed"):
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    data = surefoot.Resumable(make_loader())
    state = {"model": model, "optimizer": optimizer, "schedule": schedule, "data": data}
    state |= {"rng": surefoot.RandomState(), "in_pass": 0}
    with contextlib.suppress(Killed), surefoot.Run(folder, **options) as run:
        _, step = run.resume(state)
        for _ in range(data.epoch, 3):
            for batch in data:
                if state["in_pass"] == limit:
                    break
                optimizer.zero_grad()
                model(batch + noise()).tanh().square().mean().backward()
                optimizer.step()
                step += 1
                state["in_pass"] += 1
                if step % every == 0:
                    run.save(step, state)
                if step == dies_at:
                    raise Killed
            schedule.step()
            step += 1
            state["in_pass"] = 0
            if step % every == 0:
                run.save(step, state)
            if step == dies_at:
                raise Killed
        return step, [parameter.tolist() for parameter in model.parameters()]
    return None


def _as_one_of_two_ranks(folder, rank):
    store = torch.distributed.FileStore(str(folder / "store"), 2)
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)

    def loader(workers=0):
        return DataLoader(Noisy(16), 2, sampler=DistributedSampler(range(16)), num_workers=workers)

    options = {"seed": rank, "every": 3, "distributed": True}
    unbroken = train(folder / "unbroken", loader, **options)
    train(folder / "killed", loader, dies_at=7, **options)
    assert unbroken and train(folder / "killed", lambda: loader(1), **options) == unbroken

    data = surefoot.Resumable(loader())
    with surefoot.Run(folder / "alone", distributed=True) as run:
        try:
            run.resume({"data": data})
        except surefoot.MismatchError as error:
            assert "the number of ranks was 1 and is 2" in str(error)
        else:
            raise AssertionError("It resumed on more ranks.")
        run.resume({"data": data, "rng": surefoot.RandomState()}, strict=False)
        assert len(list(data)) == 4
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    _as_one_of_two_ranks(Path(sys.argv[1]), int(sys.argv[2]))
