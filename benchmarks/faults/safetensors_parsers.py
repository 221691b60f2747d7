"""What the fuzzer feeds to the readers of safetensors files and of shard indexes."""

import json

import numpy as np
import safetensors.numpy

import surefoot
from surefoot.catalog.lookup import resolve

from .parsers import SEPARATOR, Parser, refusing

TENSORS = {"w": np.ones((2, 3), "f4"), "none": np.ones((0, 2), "i8"), "one": np.array(True)}


class Safetensors(Parser):
    """The first part is a shard, whose header's length is made to fit. The second is its index."""

    SHARD = "model-00001-of-00001.safetensors"

    def seeds(self):
        data = safetensors.numpy.save(TENSORS, {"format": "pt", "step": "7"})
        end = 8 + int.from_bytes(data[:8], "little")
        index = json.dumps({"weight_map": dict.fromkeys(TENSORS, self.SHARD)}).encode()
        return [SEPARATOR.join([data[8:end], data[end:], index]), data]

    def read(self, data):
        header, *rest = data.split(SEPARATOR)
        whole = len(header).to_bytes(8, "little") + header + rest[0] if rest else data
        (self.folder / self.SHARD).write_bytes(whole)
        (self.folder / "model.safetensors.index.json").write_bytes(b"".join(rest[1:]))
        for name in (self.SHARD, "model.safetensors.index.json"):
            with refusing():
                surefoot.load(self.folder / name)
                (reader := resolve(self.folder / name).open()).verify()
                for tensor in reader.tensors:
                    list(reader.blocks(tensor))
        with refusing():
            surefoot.checkpoints(self.folder)
