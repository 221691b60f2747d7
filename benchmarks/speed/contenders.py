"""Each library, used as its documentation advises. Making one imports it and does nothing else."""

import os
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np


class Contender:
    """`load` returns new tensors; `load_into` fills live ones; `start` is a background save."""

    load = load_into = start = None
    saves_again = False  # whether a later save of many small tensors is timed too

    def adopt(self, arrays):
        return arrays


class Surefoot(Contender):
    saves_again = True

    def __init__(self):
        import psutil  # noqa: F401

        import surefoot

        self.Run, self.load, self.load_into = surefoot.Run, surefoot.load, surefoot.load

    def open(self, folder, background=False):
        self.run = self.Run(folder, keep=None, background=background)

    def save(self, state, folder):
        self.run.save(1, state).result()

    def start(self, state, folder, step):
        return self.run.save(step, state).result


class SurefootOnTorch(Surefoot):
    def __init__(self):
        super().__init__()
        import torch

        self.torch, self.load = torch, None

    def adopt(self, arrays):
        return {name: self.torch.from_numpy(array) for name, array in arrays.items()}


class Safetensors(Contender):
    saves_again = True

    def __init__(self):
        import safetensors.numpy

        self.library = safetensors.numpy

    def save(self, state, folder):
        self.library.save_file(state, f"{folder}/state.safetensors")

    def load(self, folder):
        return self.library.load_file(f"{folder}/state.safetensors")

    def load_into(self, folder, state):
        with self.library.safe_open(f"{folder}/state.safetensors", "np") as file:
            for name, array in state.items():
                array[...] = file.get_tensor(name)


class TorchSave(Contender):
    def __init__(self):
        import torch
        import torch.utils.serialization

        self.torch = torch

    def adopt(self, arrays):
        return {name: self.torch.from_numpy(array) for name, array in arrays.items()}

    def save(self, state, folder):
        self.torch.save(state, f"{folder}/state.pt")

    def load(self, folder):
        return self.torch.load(f"{folder}/state.pt")

    def load_into(self, folder, state):
        for name, tensor in self.torch.load(f"{folder}/state.pt", mmap=True).items():
            state[name].copy_(tensor)


class SafetensorsOnTorch(TorchSave):
    saves_again = True

    def __init__(self):
        super().__init__()
        import safetensors.torch

        self.library, self.load = safetensors.torch, None

    def save(self, state, folder):
        self.library.save_file(state, f"{folder}/state.safetensors")

    def load_into(self, folder, state):
        for name, tensor in self.library.load_file(f"{folder}/state.safetensors").items():
            state[name].copy_(tensor)


class TorchDistributed(TorchSave):
    def __init__(self):
        super().__init__()
        import torch.distributed.checkpoint as library

        self.library = library

    def save(self, state, folder):
        writer = self.library.FileSystemWriter(folder, sync_files=False)  # The flush is added.
        self.library.save(state, storage_writer=writer)

    def load(self, folder):
        listed = self.library.FileSystemReader(folder).read_metadata().state_dict_metadata
        state = {name: self.torch.empty(entry.size) for name, entry in listed.items()}
        self.load_into(folder, state)
        return state

    def load_into(self, folder, state):
        self.library.load(state, checkpoint_id=folder)

    def start(self, state, folder, step):
        future: Future = self.library.async_save(state, checkpoint_id=f"{folder}/{step}")
        return future.result


class TensorFlow(Contender):
    def __init__(self):
        import tensorflow as tf

        self.tf = tf

    def adopt(self, arrays):
        variables = {name: self.tf.Variable(arrays.pop(name)) for name in list(arrays)}
        return self.tf.train.Checkpoint(**variables)

    def save(self, state, folder):
        state.write(f"{folder}/state")

    def load(self, folder):
        reader = self.tf.train.load_checkpoint(f"{folder}/state")
        return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}

    def load_into(self, folder, state):
        state.read(f"{folder}/state").assert_consumed()

    def start(self, state, folder, step):
        state.write(f"{folder}/{step}", self.tf.train.CheckpointOptions(enable_async=True))
        return state.sync


class Orbax(Contender):
    def __init__(self):
        import jax
        import orbax.checkpoint

        self.jax, self.library = jax, orbax.checkpoint

    def adopt(self, arrays):
        self.checkpointer = self.library.StandardCheckpointer()
        return {name: self.jax.device_put(arrays.pop(name)) for name in list(arrays)}

    def save(self, state, folder):
        self.start(state, folder, "state")()

    def load(self, folder):
        return self.load_into(folder, None)

    def load_into(self, folder, state):
        return self.jax.block_until_ready(self.checkpointer.restore(f"{folder}/state", state))

    def start(self, state, folder, step):
        self.checkpointer.save(f"{folder}/{step}", state)
        return self.checkpointer.wait_until_finished


class Bare(Contender):
    """Plain writes and reads of the bytes, and in place of a background save, one copy."""

    copies = None

    def save(self, state, folder):
        with open(f"{folder}/bytes", "wb") as file:
            for array in state.values():
                file.write(array.data)

    def load(self, folder):
        return {"bytes": np.fromfile(f"{folder}/bytes", np.uint8)}

    def start(self, state, folder, step):
        self.copies = self.copies or {name: np.empty_like(a) for name, a in state.items()}
        for name, array in state.items():
            np.copyto(self.copies[name], array)
        return os.getpid


class Device(Contender):
    """The floor: as many bytes from one buffer, past the page cache, with no copy or checksum."""

    def save(self, state, folder):
        size, block = sum(array.nbytes for array in state.values()), 8 << 20
        memory = np.full(2 * block, 7, np.uint8)  # NumPy asks for huge pages.
        memory = memory[-memory.ctypes.data % (2 << 20) :][:block]
        memory[: 4 << 20].view(np.float32)[:] = np.resize(next(iter(state.values())), 1 << 20)
        memory[4 << 20 :] = memory[: 4 << 20]
        descriptor = os.open(f"{folder}/bytes", os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
        os.posix_fallocate(descriptor, 0, size)
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(lambda at: os.pwrite(descriptor, memory, at), range(0, size, block)))
        os.close(descriptor)


ALL = {
    "Surefoot": Surefoot,
    "Surefoot, PyTorch": SurefootOnTorch,
    "safetensors": Safetensors,
    "safetensors.torch": SafetensorsOnTorch,
    "torch.save": TorchSave,
    "torch.distributed.checkpoint": TorchDistributed,
    "tf.train.Checkpoint": TensorFlow,
    "Orbax": Orbax,
    "bare disk and copy": Bare,
    "bare direct writes": Device,
}
