import hashlib
import json

import pytest

import surefoot

pytestmark = pytest.mark.portable


def describe(array, dtype):
    if dtype == "string":
        data = b"".join(len(item).to_bytes(8, "little") + item for item in array.flat)
    else:
        assert array.dtype.name == dtype
        data = array.tobytes()
    return {"dtype": dtype, "shape": list(array.shape), "sha256": hashlib.sha256(data).hexdigest()}


def test_every_checkpoint_reads_as_tensorflow_reads_it(corpus):
    cases = json.loads((corpus / "expected.json").read_text("utf-8"))["checkpoints"]
    assert cases
    for case in cases:
        prefix = corpus / case["prefix"]
        (checkpoint,) = surefoot.checkpoints(prefix.parent)
        checkpoint.verify()
        tensors = checkpoint.tensors
        for path in (prefix, prefix.parent, checkpoint.path, *prefix.parent.iterdir()):
            loaded = surefoot.load(path)
            found = {name: describe(array, tensors[name].dtype) for name, array in loaded.items()}
            assert found == case["tensors"], path


def test_a_state_file_without_its_checkpoints_says_what_it_names(corpus):
    for folder in (corpus / "state").iterdir():
        assert surefoot.checkpoints(folder) == []
        with pytest.raises(surefoot.NotFoundError, match="whose index is missing"):
            surefoot.load(folder)
