"""What the fuzzer feeds to the readers that join the shares of several ranks."""

import pickle
import shutil
from pathlib import Path

from surefoot import state
from surefoot.formats.base import Listing
from surefoot.formats.dcp import DCP
from surefoot.formats.deepspeed import ZERO
from surefoot.storage import open_store

from .folder_parsers import Folder
from .parsers import Parser, refusing
from .pickle_parsers import members_of, zipped

SAVED = Path(__file__).parents[2] / "tests/fixtures/deepspeed"


def opened(format, folder):
    store = open_store(folder)
    return format.reference(*store.parent(), Listing(store)).open()


def read_all(format, folder):
    with refusing():
        reader = opened(format, folder)
        with refusing():
            reader.verify()
        repr(state.restore(reader))
        for tensor in list(reader.tensors)[:6]:
            list(reader.blocks(tensor))


class Dcp(Folder):
    def fill(self):
        import torch
        from torch.distributed import checkpoint

        quarters = {f"{row},{column}": torch.ones(1, 2) for row in (0, 1) for column in (0, 2)}
        optimizer = {"state": {0: {"step": torch.tensor(1)}}, "param_groups": [{"params": [0]}]}
        saved = {**quarters, "optimizer": optimizer, "pair": (torch.ones(1), "a"), "step": 2}
        checkpoint.save(saved, checkpoint_id=self.folder, no_dist=True)
        # The quarters become the chunks of one tensor, as if four ranks had saved it.
        metadata = pickle.loads((self.folder / ".metadata").read_bytes())
        entries, index = metadata.state_dict_metadata, checkpoint.metadata.MetadataIndex
        chunks = []
        for name in quarters:
            entries["w"] = entries.pop(name)
            chunks += entries["w"].chunks
            chunks[-1].offsets = torch.Size(map(int, name.split(",")))
            place = metadata.storage_data.pop(index(name, [0, 0]))
            metadata.storage_data[index("w", chunks[-1].offsets)] = place
        entries["w"].size, entries["w"].chunks = torch.Size([2, 4]), chunks
        (self.folder / ".metadata").write_bytes(pickle.dumps(metadata))
        assert opened(DCP, self.folder).read(["w"])["w"].sum() == 8

    def check(self):
        read_all(DCP, self.folder)


class DeepSpeed(Parser):
    """An input's first byte chooses a file. The rest is its pickle, under valid checksums."""

    def seeds(self):
        for name in ("stage-2", "stage-3"):
            shutil.copytree(SAVED / name / "global_step2", self.folder / name)
        paths = sorted(self.folder.glob("*/*.pt"))
        self.files = [(path, path.read_bytes(), members_of(path)) for path in paths]
        return [bytes([n]) + members["data.pkl"] for n, (_, _, members) in enumerate(self.files)]

    def read(self, data):
        path, original, members = self.files[int.from_bytes(data[:1], "little") % len(self.files)]
        path.write_bytes(zipped({**members, "data.pkl": data[1:]}))
        try:
            read_all(ZERO, path.parent)
        finally:
            path.write_bytes(original)
