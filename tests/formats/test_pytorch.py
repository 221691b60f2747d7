"""Files that the real PyTorch writes."""

import argparse
import collections
import enum
import json
import os
import random
import sys
import zipfile
from unittest import mock

import numpy as np
import pytest
import torch
from support.compatibility import zip_exactly

import surefoot
from surefoot.catalog.lookup import resolve
from surefoot.codec import blocks
from surefoot.codec.trees import StandIn

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TYPES = [torch.float64, torch.float32, torch.half, torch.bfloat16, torch.cfloat, torch.cdouble]
TYPES += [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]
NEWER_TYPES = [torch.uint16, torch.uint64, torch.float8_e4m3fn, torch.float8_e5m2]
SCALARS = [None, True, -3, 1 << 80, 0.1, 2j, "é\n", b"\xff", b"", range(3), {1, "a"}, frozenset()]
SCALARS += [np.float32(0.5), np.int64(4), np.bool_(True), np.datetime64("2020-01-01")]
KEYS = ["a", "b", "a/b", "", "0", 0, 1, None, (1, "x"), b"k", 0.5, "\x1b"]
both_formats = pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "older"])


class Colour(enum.Enum):
    RED = 1


class Marked(torch.Tensor):
    pass


@pytest.fixture
def save(tmp_path):
    def save(value, is_zip=True, **options):
        torch.save(value, tmp_path / "x.pt", _use_new_zipfile_serialization=is_zip, **options)
        return tmp_path / "x.pt"

    return save


def random_tensor(draws, types, earlier):
    if earlier and draws.random() < 0.3:
        tensor = draws.choice(earlier)
    else:
        shape = [draws.choice([0, 1, 2, 3, 3, 5, 5]) for _ in range(draws.randrange(4))]
        dtype = draws.choice(types)
        tensor = (torch.randn(shape, dtype=dtype if dtype.is_complex else None) * 9).to(dtype)
    for change in draws.choices(range(7), k=draws.randrange(3)):
        if change == 0:
            tensor = tensor.permute(draws.sample(range(tensor.ndim), tensor.ndim))
        elif change == 1 and tensor.ndim:
            tensor = tensor[..., draws.randrange(2) :: draws.randint(1, 2)]
        elif change == 2 and tensor.ndim < 5:
            tensor = tensor.expand(2, *tensor.shape)
        elif change == 3 and tensor.is_complex():
            tensor = tensor.conj()
        elif change == 4 and tensor.dtype in TYPES[:6]:
            tensor = torch._neg_view(tensor)
    earlier.append(tensor)
    return torch.nn.Parameter(tensor, False) if draws.random() < 0.1 else tensor


def random_state(draws, types, earlier, depth=0):
    kind = draws.randrange(0 if depth < 3 else 4, 9 if depth else 4)
    if kind < 4:
        items = [random_state(draws, types, earlier, depth + 1) for _ in range(draws.randrange(6))]
        pairs = zip_exactly(draws.sample(KEYS, len(items)), items)
        make = [list, tuple, dict, collections.OrderedDict][kind]
        return make(items if kind < 2 else pairs)
    if kind == 4:
        dtype = draws.choice(["f4", ">i2", "U3", "S2", "?", "m8[ms]", "i1,>f8"])
        return np.arange(6).reshape(2, 3).astype(dtype, draws.choice("CF"))
    return draws.choice(SCALARS) if kind == 5 else random_tensor(draws, types, earlier)


def assert_same(loaded, saved, arrays):
    if isinstance(saved, torch.Tensor):
        assert (f"torch.{loaded.dtype.name}", loaded.shape) == (str(saved.dtype), saved.shape)
        plain = torch.empty(saved.shape, dtype=saved.dtype).copy_(saved)
        if saved.dtype in TYPES[:6]:  # PyTorch's negation of a complex zero keeps its sign.
            assert loaded.astype("c16").tolist() == plain.to(torch.cdouble).tolist()
        else:
            assert loaded.tobytes() == bytes(plain.untyped_storage())
        assert loaded.flags.writeable and loaded.flags.c_contiguous
        assert not any(np.may_share_memory(loaded, other) for other in arrays)
        arrays.append(loaded)
    elif isinstance(saved, np.ndarray):
        assert loaded.dtype == saved.dtype.newbyteorder("=") and loaded.tolist() == saved.tolist()
    elif isinstance(saved, (dict, list, tuple)):
        assert type(loaded) is type(saved) and len(loaded) == len(saved)
        for key in saved if isinstance(saved, dict) else range(len(saved)):
            assert_same(loaded[key], saved[key], arrays)
    else:
        assert type(loaded) is type(saved) and loaded == saved


@both_formats
def test_random_states_come_back_as_they_were_saved(save, is_zip):
    for seed in range(120):
        draws = random.Random(seed)
        torch.manual_seed(seed)
        state = random_state(draws, TYPES + NEWER_TYPES * is_zip, [])
        path = save(state, is_zip, pickle_protocol=draws.choice([2, 2, 3, 4, 5]))
        assert_same(surefoot.load(path), state, [])
        resolve(path).open().verify()


def test_public_files_give_what_pytorch_gives(corpus):
    entries = json.loads((corpus / "others.json").read_text())
    paths = [corpus / e["file"] for e in entries if e["note"].startswith(("torch", "Lightning"))]
    assert len(paths) == 4
    for path in paths:
        assert_same(surefoot.load(path), torch.load(path, "cpu"), [])
    summary = resolve(corpus / "others/epoch=9-step=10.ckpt").open().summary
    assert (summary.kind, summary.step, summary.checksummed) == ("Lightning", 10, True)


@both_formats
def test_nothing_that_a_pickle_names_is_called(tmp_path, save, is_zip):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    loaded = surefoot.load(save({"w": torch.ones(2), "extra": MakesAFolder()}, is_zip))
    assert loaded["w"].tolist() == [1, 1] and loaded["extra"].type.endswith(".mkdir")
    assert not (tmp_path / "ran").exists()


@both_formats
def test_a_whole_model_and_optimizer_show_their_tensors(save, is_zip):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(3, 2)).sum().backward()
    optimizer.step()
    model[0].__dict__["owner"] = model
    loaded = surefoot.load(save({"model": model, "optimizer": optimizer}, is_zip))
    assert loaded["model"].type == "torch.nn.modules.container.Sequential"
    assert_same(loaded["model"]["_modules"]["0"]["_parameters"]["weight"], model[0].weight, [])
    assert ["exp_avg" in each for each in loaded["optimizer"]["state"].values()] == [True] * 4


def test_a_web_of_objects_gives_each_once(save):
    web = [argparse.Namespace(w=torch.ones(1)) for _ in range(15)]
    for each in web:
        each.others = list(web)
    assert len(resolve(save(web)).open().tensors) == 15


def test_what_pytorch_and_python_spell_in_their_own_ways(save):
    saved = {
        "size": torch.Size([2, 3]),
        "names": [torch.bfloat16, torch.device("cuda", 1)],
        "lists": collections.defaultdict(list, a=[1]),
        "milestones": collections.Counter([30, 80]),
        "queue": collections.deque([1, 2], 5),
        "keys": {Colour.RED: 1, np.int64(2): 2, torch.half: 3},
        "buffer": bytearray(b"ab"),
    }
    expected = {**saved, "names": ["bfloat16", "cuda:1"], "queue": [1, 2]}
    expected["keys"] = {f"<{__name__}.Colour 0>": 1, 2: 2, "float16": 3}
    with mock.patch.dict(sys.modules, {__name__: argparse.Namespace(**globals())}):
        assert surefoot.load(save(saved)) == expected
        assert surefoot.load(save(torch.ones(2).as_subclass(Marked))).tolist() == [1, 1]
    state = torch.nn.BatchNorm1d(2).state_dict()
    assert surefoot.load(save(state))._metadata == state._metadata


def test_unusual_tensors_do_not_fail_the_file(save):
    eye = torch.eye(2)
    scales, zeros = torch.tensor([0.5, 0.25]), torch.tensor([0, 0])
    saved = {
        "coo": eye.to_sparse(),
        "csr": eye.to_sparse_csr(),
        "meta": eye.to("meta"),
        "channels": torch.quantize_per_channel(eye, scales, zeros, 0, torch.qint8),
        "nibbles": torch.quantize_per_tensor(eye, 0.5, 0, torch.quint4x2),
        "nested": torch.nested.nested_tensor([eye, eye[:1]]),
    }
    loaded = surefoot.load(save(saved))
    assert all(isinstance(each, StandIn) for each in loaded.values())
    assert loaded["coo"]["values"].tolist() == loaded["csr"]["values"].tolist() == [1, 1]
    assert loaded["meta"] == {"dtype": "float32", "shape": (2, 2)}
    assert loaded["channels"]["values"].tolist() == [[2, 0], [0, 4]]
    for dtype in (torch.complex32, torch.float8_e8m0fnu):
        target = {"w": torch.zeros(2, 2).to(dtype)}
        surefoot.load(save({"w": (eye + 1).to(dtype)}), target)
        assert bytes(target["w"].untyped_storage()) == bytes((eye + 1).to(dtype).untyped_storage())


@both_formats
def test_storage_that_was_on_a_gpu(save, is_zip):
    with mock.patch("torch.serialization.location_tag", return_value="cuda:3"):
        path = save(torch.ones(2), is_zip)
    assert b"cuda:3" in path.read_bytes() and surefoot.load(path).tolist() == [1, 1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.cfloat, torch.int64])
def test_a_file_from_a_big_endian_machine(save, dtype):
    tensor = torch.arange(6).to(dtype).reshape(2, 3).T
    swapped = tensor.clone()
    swapped.untyped_storage().byteswap(dtype)
    with mock.patch("sys.byteorder", "big"):
        path = save(swapped)
    assert torch.equal(torch.load(path), tensor)
    assert_same(surefoot.load(path), tensor, [])


def test_checksums_that_were_turned_off_are_not_damage(save):
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        path = save(torch.ones(9))
    (reader := resolve(path).open()).verify()
    assert not reader.summary.checksummed and surefoot.load(path).sum() == 9


@pytest.mark.parametrize("step", [7, np.int32(7), np.array(7), torch.tensor(7), torch.tensor(7.0)])
def test_a_step_counts_however_it_is_held(save, step):
    assert resolve(save({"step": step})).open().summary.step == 7


@pytest.mark.parametrize("form", ["zip", "older", "deflated"])
def test_blocks_are_cut_as_for_any_format(save, monkeypatch, form):
    monkeypatch.setattr(blocks, "BLOCK", 100_000)
    flat = torch.arange(1_200_000, dtype=torch.int32)
    saved = {"all": flat.reshape(3, -1), "part": flat[7:300_007], "turned": flat.reshape(4, -1).T}
    path = save({**saved, "few": flat[5:50:3]}, form != "older")
    if form == "deflated":
        with zipfile.ZipFile(path) as file:
            members = {name: file.read(name) for name in file.namelist()}
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as file:
            for name in sorted(members, reverse=True):
                file.writestr(name, members[name])
    reader = resolve(path).open()
    assert reader.read(["few"])["few"].tolist() == list(range(5, 50, 3))
    for name, tensor in saved.items():
        pairs = zip_exactly(reader.blocks(name), blocks.of_array(tensor.numpy()))
        assert all(np.array_equal(*pair) for pair in pairs)
    if form != "older":
        data = bytearray(path.read_bytes())
        data[len(data) * 3 // 4] ^= 1
        path.write_bytes(data)
        for name in saved:
            with pytest.raises(surefoot.DamagedError):
                list(resolve(path).open().blocks(name))


def test_torchscript_is_checked_and_not_loaded(corpus):
    (reader := resolve(corpus / "others/foo.pt").open()).verify()
    assert reader.summary.kind == "TorchScript"
    with pytest.raises(surefoot.SurefootError, match=r"torch\.jit\.load"):
        surefoot.load(corpus / "others/foo.pt")


def test_an_exported_program_is_checked_and_not_loaded(tmp_path):
    members = {"x/data/weights/weight_0": "0", "x/archive_format": "pt2", "x/.data/version": "6"}
    with zipfile.ZipFile(tmp_path / "x.pt2", "w") as file:
        for name, content in members.items():
            file.writestr(name, content)
    with pytest.raises(surefoot.SurefootError, match=r"torch\.export\.load"):
        surefoot.load(tmp_path / "x.pt2")
