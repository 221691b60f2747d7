"""The checkpoint formats, a module each. A new one is a module and an entry in `FORMATS`."""

from surefoot.formats.base import Format
from surefoot.formats.dcp import DCP
from surefoot.formats.deepspeed import ZERO
from surefoot.formats.files import IMPOSTOR
from surefoot.formats.flax import FLAX
from surefoot.formats.hdf5 import HDF5
from surefoot.formats.huggingface import ACCELERATE, OUTPUT, PRETRAINED, TRAINER
from surefoot.formats.keras_zip import KERAS
from surefoot.formats.native import NATIVE
from surefoot.formats.npy import NPY, NPZ
from surefoot.formats.orbax import ORBAX
from surefoot.formats.pytorch import TORCH
from surefoot.formats.safetensors import SAFETENSORS
from surefoot.formats.shard_index import SHARD_INDEX
from surefoot.formats.tensorflow import TENSORFLOW

# A folder's checkpoints are in this order, oldest first. A file belongs to the first that finds it.
FORMATS: dict[str, Format] = {
    each.name: each
    for each in (
        TENSORFLOW,
        NATIVE,
        # Other libraries' folders.
        TRAINER,
        ACCELERATE,
        OUTPUT,
        PRETRAINED,
        DCP,
        ZERO,
        ORBAX,
        # Other libraries' files.
        TORCH,
        NPZ,
        NPY,
        SHARD_INDEX,
        HDF5,
        KERAS,
        SAFETENSORS,
        FLAX,
        # What is named like a checkpoint, and is none.
        IMPOSTOR,
    )
}
