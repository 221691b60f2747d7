"""What the fuzzer feeds to the readers of folders, and of HDF5, Keras and Flax files."""

import io
import json
import re
import zipfile
from unittest import mock

import numpy as np
import safetensors.numpy

import surefoot
from surefoot.catalog.scan import Catalog
from surefoot.codec import crc, hdf5
from surefoot.storage import open_store

from .parsers import SEPARATOR, Parser, refusing


class AnyChecksum:
    """Stands in for a checksum function, and for its result, which equals everything."""

    def __call__(self, *arguments):
        return self

    to_bytes = __call__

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


def flax_files():
    import msgpack

    def array(values, code=1):
        fields = values.shape, values.dtype.name, values.tobytes()
        return msgpack.ExtType(code, msgpack.packb(fields))

    chunks = {"0": array(np.ones(4, "f2")), "1": array(np.ones(2, "f2"))}
    chunked = {"__msgpack_chunked_array__": True, "shape": {"0": 2, "1": 3}, "chunks": chunks}
    odd = [msgpack.ExtType(2, msgpack.packb([1.0, 2.0])), msgpack.ExtType(4, msgpack.packb([1]))]
    yield msgpack.packb({"params": {"w": array(np.ones((2, 40)))}, "step": array(np.int32(3), 3)})
    yield msgpack.packb({"large": chunked, "odd": odd, "plain": {1: None, 2: b"x", 3: 0.5}})
    yield msgpack.packb({"a": "PLACEHOLDER://a", "b": [array(np.ones(2))], "step": 2})


class Flax(Parser):
    def seeds(self):
        return list(flax_files())

    def read(self, data):
        (self.folder / "checkpoint_2").write_bytes(data)
        check_all(self.folder, load=True)


class Orbax(Folder):
    """TensorStore checks the checksums of OCDBT, so they are made to fit."""

    loads = True
    room = 2 << 30  # for TensorStore's threads, and what arrays of zeros may expand to

    def fill(self):
        import tensorstore

        sizes = {"max_inline_value_bytes": 40, "max_decoded_node_bytes": 150}
        database = {"driver": "ocdbt", "config": {"compression": None, **sizes}}
        database["base"] = f"file://{self.folder}/packed/"
        zstd = [{"name": "bytes"}, {"name": "zstd"}]
        sharded = {"name": "sharding_indexed", "configuration": {"chunk_shape": [2]}}
        for item, name, driver, metadata in (
            ("packed", "a", "zarr", {"compressor": None, "chunks": [2]}),
            ("old", "a", "zarr", {"compressor": {"id": "zstd"}}),
            ("zarr", "a", "zarr3", {"codecs": [sharded]}),
            ("zarr", "b.0", "zarr3", {"codecs": zstd}),
        ):
            files = f"file://{self.folder}/{item}/{name}/"
            store = database | {"path": f"{name}/"} if item == "packed" else files
            spec = {"driver": driver, "kvstore": store, "metadata": metadata}
            array = tensorstore.open(spec, create=True, dtype="int8", shape=[4])
            array.result()[:] = np.ones(4, "i1")

        def leaf(kind, *keys):
            named = [{"key": str(key), "key_type": 1 if key == 0 else 2} for key in keys]
            return {"key_metadata": named, "value_metadata": {"value_type": kind}}

        leaves = {"a": leaf("jax.Array", "a"), "n": leaf("None", "n")}
        more = {"b": leaf("scalar", "b", 0), "s": leaf("string", "s")}
        handlers = {"packed": "a.PyTreeCheckpointHandler", "notes": "a.JsonCheckpointHandler"}
        self.write(
            {
                "_CHECKPOINT_METADATA": {"item_handlers": handlers, "commit_timestamp_nsecs": 1},
                "packed/_METADATA": {"tree_metadata": leaves, "use_ocdbt": True},
                "zarr/_METADATA": {"tree_metadata": leaves | more},
                "zarr/_strings.json": {"s": "text"},
                "old/checkpoint": list(flax_files())[-1],
                "notes/metadata": [1],
            }
        )
        surefoot.load(self.folder)

    def read(self, data):
        data = bytearray(data)
        for piece in re.finditer(rb"\x0c\xdb(:\*| \xde)", bytes(data)):
            start = piece.start()
            end = start + int.from_bytes(data[start + 4 : start + 12], "little")
            if start + 18 <= end <= len(data):
                data[end - 4 : end] = crc.crc32c(bytes(data[start : end - 4])).to_bytes(4, "little")
        super().read(bytes(data))


def hdf5_files():
    import h5py

    for version, user_block in (("earliest", 0), ("earliest", 512), ("v108", 0), ("latest", 512)):
        data = io.BytesIO()
        with h5py.File(data, "w", libver=(version, "latest"), userblock_size=user_block) as file:
            file["layers/0"] = np.ones((2, 3), "f4")
            if user_block:
                file.create_dataset("packed", data=np.arange(9), compression="gzip")
        yield data.getvalue()


class Hdf5(Parser):
    room = 1 << 30  # for what a compressed array may expand to

    def seeds(self):
        return list(hdf5_files())

    def read(self, data):
        (self.folder / "model.h5").write_bytes(data)
        with mock.patch.object(hdf5, "lookup3", AnyChecksum()):
            check_all(self.folder)
        with refusing():
            surefoot.load(self.folder / "model.h5")


class Keras(Parser):
    """An input is a zip file, or, if it starts with the separator, the weights to put in one."""

    room = Hdf5.room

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
        with refusing():
            surefoot.load(self.folder / "model.keras")
