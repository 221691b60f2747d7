"""Surefoot and its peers, each through its own manager or else with a new name for each step.

Each keeps two steps. `save` returns once the library calls the save done. `load` gives the step and
its arrays, from the newest save unless a step is named, or None if it finds nothing.
"""

import importlib
import os
import shutil

from .values import state_at

KEEP = 2


class Saver:
    modules = ()

    @classmethod
    def warm_up(cls):
        """Only imports, since TensorFlow and JAX cannot be forked once they have run anything."""
        for name in cls.modules:
            importlib.import_module(name)

    def __init__(self, folder, size):
        self.folder, self.size = folder, size
        folder.mkdir(exist_ok=True)


class Surefoot(Saver):
    modules = ("psutil", "surefoot.run.run", "surefoot.state.frameworks.numpy")

    def __init__(self, folder, size, mirror=None):
        import surefoot

        self.folder, self.size = folder, size
        self.run = surefoot.Run(folder, keep=KEEP, mirror=mirror)

    def save(self, step, arrays):
        self.run.save(step, arrays).result()

    def load(self, step=None):
        named = None if step is None else max(self.folder.glob(f"*-{step}.index"))
        arrays, step = self.run.resume(state_at(0, self.size), named)
        return (step, arrays) if self.run.resumed else None


class Unmanaged(Saver):
    """For a library that leaves names and pruning to its user."""

    def __init__(self, folder, size):
        super().__init__(folder, size)
        self.failed = set()

    def steps(self):
        return sorted(int(path.name) for path in self.folder.glob("[0-9]*"))

    def save(self, step, arrays):
        self.failed.add(step)
        self.write(self.folder / str(step), arrays)
        self.failed.remove(step)
        steps = self.steps()
        # What a failed save left must not push out a good step, or the loss would be ours.
        kept = [each for each in steps if each not in self.failed][-KEEP:]
        for old in (each for each in steps if kept and each < kept[0]):
            path = self.folder / str(old)
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    def load(self, step=None):
        step = step or max(self.steps(), default=None)
        return step and (step, self.read(self.folder / str(step)))


class Safetensors(Unmanaged):
    modules = ("safetensors.numpy",)

    def write(self, path, arrays):
        import safetensors.numpy

        safetensors.numpy.save_file(arrays, path)

    def read(self, path):
        import safetensors.numpy

        return safetensors.numpy.load_file(path)


def torch_tensors(arrays):
    import torch

    return {name: torch.from_numpy(array) for name, array in arrays.items()}


class TorchSave(Unmanaged):
    modules = ("torch",)

    def write(self, path, arrays):
        import torch

        torch.save(torch_tensors(arrays), path)

    def read(self, path):
        import torch

        return {name: each.numpy() for name, each in torch.load(path, weights_only=True).items()}


class TorchSaveWithCare(TorchSave):
    """As a careful user wraps it: under another name, flushed, renamed, and the folder flushed."""

    def write(self, path, arrays):
        super().write(self.folder / "unfinished", arrays)
        _flush(self.folder / "unfinished")
        os.replace(self.folder / "unfinished", path)
        _flush(self.folder)


def _flush(path):
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class TorchDistributed(Unmanaged):
    modules = ("torch.distributed.checkpoint",)

    def steps(self):
        """It writes `.metadata` last, so a folder without one is unfinished."""
        return [step for step in super().steps() if (self.folder / f"{step}/.metadata").exists()]

    def write(self, path, arrays):
        import torch.distributed.checkpoint as dcp

        dcp.save(torch_tensors(arrays), checkpoint_id=path, no_dist=True)

    def read(self, path):
        import torch.distributed.checkpoint as dcp

        tensors = torch_tensors(state_at(0, self.size))
        dcp.load(tensors, checkpoint_id=path, no_dist=True)
        return {name: tensor.numpy() for name, tensor in tensors.items()}


class TensorFlow(Saver):
    modules = ("tensorflow",)

    def __init__(self, folder, size):
        import tensorflow as tf

        super().__init__(folder, size)
        self.variables = {name: tf.Variable(array) for name, array in state_at(0, size).items()}
        self.checkpoint = tf.train.Checkpoint(**self.variables)
        self.manager = None

    def _manager(self):
        import tensorflow as tf

        if not self.manager:  # It reads the state file, which naming a step must get around.
            self.manager = tf.train.CheckpointManager(self.checkpoint, str(self.folder), KEEP)
        return self.manager

    def save(self, step, arrays):
        for name, array in arrays.items():
            self.variables[name].assign(array)
        self._manager().save(step)

    def load(self, step=None):
        path = f"{self.folder}/ckpt-{step}" if step else self._manager().latest_checkpoint
        if not path:
            return None
        self.checkpoint.restore(path).assert_consumed()
        return int(path.rpartition("-")[2]), {k: v.numpy() for k, v in self.variables.items()}


class Orbax(Saver):
    modules = ("orbax.checkpoint",)

    def __init__(self, folder, size):
        import orbax.checkpoint as ocp

        super().__init__(folder, size)
        options = ocp.CheckpointManagerOptions(max_to_keep=KEEP, cleanup_tmp_directories=True)
        self.manager, self.args = ocp.CheckpointManager(folder, options=options), ocp.args

    def save(self, step, arrays):
        if not self.manager.save(step, args=self.args.StandardSave(arrays)):
            raise RuntimeError("Orbax declined to save")
        self.manager.wait_until_finished()

    def load(self, step=None):
        step, target = step or self.manager.latest_step(), state_at(0, self.size)
        return step and (step, self.manager.restore(step, args=self.args.StandardRestore(target)))


SAVERS = {
    "surefoot": Surefoot,
    "safetensors": Safetensors,
    "torch.save": TorchSave,
    "torch.save+fsync": TorchSaveWithCare,
    "torch.distributed": TorchDistributed,
    "tf.train": TensorFlow,
    "orbax": Orbax,
}
