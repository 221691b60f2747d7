"""Every parser that the fuzzer can feed, by the name that its command takes."""

from . import folder_parsers, parsers, pickle_parsers, safetensors_parsers, sharded_parsers

PARSERS = {
    "table": parsers.Table,
    "manifest": parsers.Manifest,
    "state-file": parsers.StateFile,
    "records": parsers.Records,
    "safetensors": safetensors_parsers.Safetensors,
    "trainer-folder": folder_parsers.TrainerFolder,
    "hdf5": folder_parsers.Hdf5,
    "keras": folder_parsers.Keras,
    "flax": folder_parsers.Flax,
    "orbax": folder_parsers.Orbax,
    "dcp": sharded_parsers.Dcp,
    "deepspeed": sharded_parsers.DeepSpeed,
    "torch-zip": pickle_parsers.TorchZip,
    "torch-pickle": pickle_parsers.TorchPickle,
    "torch-older": pickle_parsers.TorchOlder,
    "npz": pickle_parsers.Npz,
    "npy": pickle_parsers.Npy,
}
