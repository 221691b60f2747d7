"""What the fuzzer feeds to the readers of folders, and of the formats that are only checked."""

import io
import json
import zipfile
from unittest import mock

import numpy as np
import safetensors.numpy

import surefoot
from surefoot.catalog.scan import Catalog
from surefoot.codec import hdf5, ocdbt, zarr
from surefoot.storage import open_store

from .parsers import SEPARATOR, Parser, refusing


class AnyChecksum:
    """Stands in for a checksum function, and for its result, which equals everything."""

    def __call__(self, *arguments):
        return self

    crc32c = to_bytes = __call__

    def __eq__(self, other):
        return True


def check_all(folder, *, load=False):
    catalog = Catalog(open_store(folder))
    for entry in catalog.others(catalog.scan(activity=False)):
        if not entry.error:
            with refusing():
                entry.reference.open().verify()
    if load:
        with refusing():
            surefoot.load(folder)


class Folder(Parser):
    """Has a whole checkpoint. An input's first byte chooses a file, and the rest replaces it."""

    loads = False

    def __init__(self, folder):
        super().__init__(folder / "checkpoint-2")
        self.folder.mkdir()
        self.fill()
        paths = sorted(path for path in self.folder.rglob("*") if path.is_file())
        self.files = [(path, path.read_bytes()) for path in paths]

    def write(self, files):
        for name, contents in files.items():
            (path := self.folder / name).parent.mkdir(exist_ok=True, parents=True)
            is_raw = isinstance(contents, bytes)
            path.write_bytes(contents if is_raw else json.dumps(contents, indent=1).encode())

    def seeds(self):
        return [bytes([number]) + data for number, (_, data) in enumerate(self.files)]

    def read(self, data):
        path, original = self.files[int.from_bytes(data[:1], "little") % len(self.files)]
        path.write_bytes(data[1:])
        try:
            self.check()
        finally:
            path.write_bytes(original)

    def check(self):
        check_all(self.folder, load=self.loads)


class TrainerFolder(Folder):
    loads = True

    def fill(self):
        shard = "model-00001-of-00001.safetensors"
        self.write(
            {
                shard: safetensors.numpy.save({"w": np.ones(2)}),
                "model.safetensors.index.json": {"weight_map": {"w": shard}},
                "trainer_state.json": {"global_step": 2, "log_history": [{"loss": float("nan")}]},
                "config.json": {"id2label": {"0": None}, "sizes": [1, 2.5, True]},
                "tokenizer.json": {"model": {"vocab": {"a": 0, "b": 1}, "merges": [["a", "b"]]}},
                "vocab.txt": b"a\nb\n",
                "merges.txt": b"#version: 0.2\na b",
                "tokenizer.model": b"\n\x03\n\x01a\x12\x00\x1a\x02\n\x00",
                "chat_template.jinja": b'{# a #}{%- if a %}{{ \'}}\' + "\\"" }}{% endif %}',
            }
        )


class Orbax(Folder):
    def fill(self):
        import tensorstore

        for item, compression in (("plain", None), ("packed", {"id": "zstd"})):
            sizes = {"max_inline_value_bytes": 4, "max_decoded_node_bytes": 150}
            spec = {"driver": "ocdbt", "config": {"compression": compression, **sizes}}
            store = tensorstore.KvStore.open(spec | {"base": f"file://{self.folder}/{item}/"})
            with tensorstore.Transaction(atomic=True) as transaction:
                for number in range(24):
                    store.result().with_transaction(transaction)[f"w/{number}"] = b"x" * number
        zstd = [{"name": "bytes"}, {"name": "zstd"}]
        sharded = {"name": "sharding_indexed", "configuration": {"chunk_shape": [2]}}
        for name, driver, metadata in (
            ("a", "zarr", {"compressor": {"id": "zstd"}}),
            ("b", "zarr", {"compressor": None}),
            ("c", "zarr3", {"codecs": [sharded]}),
            ("d", "zarr3", {"codecs": zstd}),
        ):
            spec = {"driver": driver, "kvstore": f"file://{self.folder}/zarr/{name}/"}
            array = tensorstore.open(
                spec | {"metadata": metadata}, create=True, dtype="int8", shape=[4]
            )
            array.result()[:] = np.ones(4, "i1")
        tree = {"tree_metadata": {"w": {"value_metadata": {"value_type": "jax.Array"}}}}
        handlers = {"plain": "a.PyTreeCheckpointHandler", "notes": "a.JsonCheckpointHandler"}
        self.write(
            {
                "_CHECKPOINT_METADATA": {"item_handlers": handlers, "commit_timestamp_nsecs": 1},
                "plain/_METADATA": tree | {"use_ocdbt": True},
                "zarr/_METADATA": tree | {"store_array_data_equal_to_fill_value": True},
                "notes/metadata": [1],
            }
        )

    def read(self, data):
        waived = AnyChecksum()
        with mock.patch.object(ocdbt, "crc", waived), mock.patch.object(zarr, "crc", waived):
            super().read(data)


def hdf5_files():
    import h5py

    for version, user_block in (("earliest", 0), ("earliest", 512), ("v108", 0), ("latest", 512)):
        data = io.BytesIO()
        with h5py.File(data, "w", libver=(version, "latest"), userblock_size=user_block):
            pass
        yield data.getvalue()


class Hdf5(Parser):
    def seeds(self):
        return list(hdf5_files())

    def read(self, data):
        (self.folder / "model.h5").write_bytes(data)
        check_all(self.folder)
        with mock.patch.object(hdf5, "lookup3", AnyChecksum()):
            check_all(self.folder)


class Keras(Parser):
    """An input is a zip file, or, if it starts with the separator, the weights to put in one."""

    @staticmethod
    def zipped(weights, method=zipfile.ZIP_STORED):
        data = io.BytesIO()
        with zipfile.ZipFile(data, "w", method) as file:
            file.writestr("metadata.json", '{"keras_version": "3"}')
            file.writestr("config.json", "{}")
            file.writestr("model.weights.h5", weights)
        return data.getvalue()

    def seeds(self):
        *_, weights, _ = hdf5_files()
        return [
            SEPARATOR + weights,
            self.zipped(weights),
            self.zipped(weights, zipfile.ZIP_DEFLATED),
        ]

    def read(self, data):
        if data.startswith(SEPARATOR):
            data = self.zipped(data.removeprefix(SEPARATOR))
        (self.folder / "model.keras").write_bytes(data)
        check_all(self.folder)
