"""Loading what `torch.distributed.checkpoint` saved."""

import dataclasses
import os
import pickle
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import forking, libraries
from support.libraries import checked, made_by, problem
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.utils._pytree import tree_flatten_with_path

import surefoot
from surefoot.formats.base import Listing
from surefoot.formats.dcp import DCP
from surefoot.storage import open_store

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """What four ranks saved, as two under FSDP2 by two under tensor parallelism."""
    folder = tmp_path_factory.mktemp("ranks")
    job = forking.two_ranks()[0] | {"WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "4"}
    ranks = [job | {"RANK": rank, "LOCAL_RANK": rank} for rank in "0123"]
    modules = "torch.distributed.checkpoint", "torch.distributed.fsdp", "torch._dynamo"
    with forking.having_imported(*modules) as launch:
        launch([[str(Path(__file__).with_name("sharded_ranks.py")), str(folder)]] * 4, ranks)
    return folder


def described(tree):
    def describe(leaf):
        if isinstance(leaf, torch.Tensor):
            data = leaf.detach().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
            return str(leaf.dtype).removeprefix("torch."), tuple(leaf.shape), hash(data)
        if isinstance(leaf, np.ndarray):
            return leaf.dtype.name, leaf.shape, hash(leaf.tobytes())
        return leaf

    return {str(path): describe(leaf) for path, leaf in tree_flatten_with_path(tree)[0]}


@pytest.mark.parametrize("name", ["trained", "layouts", "uncoordinated"])
def test_the_values_are_those_that_the_ranks_held(saved, name):
    expected = torch.load(saved / f"{name}.whole")
    assert described(surefoot.load(saved / name)) == described(expected)
    reader = checked(saved)[name].reference.open()
    for tensor, whole in reader.read(reader.tensors).items():
        assert b"".join(block.tobytes() for block in reader.blocks(tensor)) == whole.tobytes()


def test_tensors_that_differ_between_ranks_are_not_taken_for_replicas(saved):
    with pytest.raises(surefoot.SurefootError, match="each rank saved a tensor of its own"):
        surefoot.load(saved / "own")


def test_one_process_resumes_what_four_trained(saved, tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(5, 8), torch.nn.Linear(8, 3))
    optimizer = torch.optim.AdamW(model.parameters())
    with surefoot.Run(tmp_path) as run:
        _, step = run.resume({"model": model, "optimizer": optimizer}, saved / "trained")
    expected = torch.load(saved / "trained.whole")
    assert step == 7 and described(dict(model.state_dict())) == described(dict(expected["model"]))
    moments = {name: optimizer.state[each] for name, each in model.named_parameters()}
    assert described(moments) == described(expected["optimizer"]["state"])


def test_an_optimizer_keeps_the_numbers_of_its_parameters(tmp_path):
    loaded = surefoot.load(made_by(libraries.dcp_run, tmp_path))
    assert loaded["step"] == 4
    assert described(loaded["optimizer"]) == described(libraries.trained()[1].state_dict())


def test_a_flipped_bit_in_any_ranks_chunk_stops_a_read(saved, tmp_path):
    folder = shutil.copytree(saved / "layouts", tmp_path / "layouts")
    for path in folder.glob("*.distcp"):
        data = path.read_bytes()
        middle = len(data) // 2
        path.write_bytes(data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :])
        with pytest.raises(surefoot.DamagedError, match=f"{path.name}.*checksum"):
            surefoot.load(folder)
        with pytest.raises(surefoot.DamagedError, match=f"{path.name}.*checksum"):
            list(checked(tmp_path)["layouts"].reference.open().blocks("several blocks"))
        path.write_bytes(data)


def cut_in_rows(folder, whole, starts):
    """Saves `whole` in chunks of rows, as if each came from a rank."""
    parts = {str(a): whole[a:b].clone() for a, b in zip(starts, [*starts[1:], len(whole)])}
    dcp.save(parts, checkpoint_id=folder, no_dist=True)
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    corner = {name: torch.Size([int(name), 0]) for name in parts}
    chunks = [ChunkStorageMetadata(corner[name], part.shape) for name, part in parts.items()]
    entry = dataclasses.replace(metadata.state_dict_metadata["0"], size=whole.shape, chunks=chunks)
    metadata.state_dict_metadata, metadata.planner_data = {"w": entry}, None
    places = metadata.storage_data.items()
    metadata.storage_data = {MetadataIndex("w", corner[i.fqn]): place for i, place in places}
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    return metadata


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([(0, 2), (4, 2)], "leave a gap"),
        ([(0, 3), (2, 2), (4, 2)], "overlap"),
        ([(0, 3), (2, 1), (4, 2)], "overlap"),
        ([(0, 2), (2, 2), (4, 3)], "lies outside"),
        ([(0, 2), (2, 1), (3, 3)], "where all of 'w' lies"),
        ([(0, 4), (4, 2)], "not the chunk"),
    ],
)
def test_chunks_that_do_not_fill_their_tensor_exactly_are_damage(tmp_path, rows, expected):
    metadata = cut_in_rows(tmp_path, torch.rand(6, 2), [0, 2, 4])
    metadata.state_dict_metadata["w"].chunks = [
        ChunkStorageMetadata(torch.Size([start, 0]), torch.Size([size, 2])) for start, size in rows
    ]
    (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(surefoot.DamagedError, match=expected):
        surefoot.load(tmp_path)
    assert expected in problem(tmp_path)


def test_a_tensor_takes_little_more_memory_than_its_size(tmp_path):
    cut_in_rows(tmp_path, whole := torch.rand(40_000, 1000), [0, 20_000])
    tracemalloc.start()
    try:
        loaded = surefoot.load(tmp_path)["w"]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert np.array_equal(loaded, whole) and peak < 1.45 * whole.nbytes


def test_dcps_metadata_calls_nothing_and_names_no_file_elsewhere(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path = made_by(libraries.dcp_run, tmp_path) / "step-2/.metadata"
    metadata = pickle.loads(path.read_bytes())
    metadata.planner_data = MakesAFolder()
    path.write_bytes(pickle.dumps(metadata))
    assert not problem(tmp_path) and not (tmp_path / "ran").exists()
    next(iter(metadata.storage_data.values())).relative_path = "../step-4/__0_0.distcp"
    path.write_bytes(pickle.dumps(metadata))
    assert "no file beside it" in problem(tmp_path)


def test_cutting_or_losing_any_file_is_caught(tmp_path):
    made_by(libraries.dcp_run, tmp_path)
    assert all(entry.summary.checksummed for entry in checked(tmp_path).values())
    libraries.assert_cuts_are_caught(tmp_path / "step-4")
    for path in list(tmp_path.glob("step-4/*")):
        path.rename(tmp_path / "aside")
        assert "incomplete" in problem(tmp_path), path
        (tmp_path / "aside").rename(path)


def test_lightnings_folder_loads_as_its_own_tool_consolidates_it(tmp_path):
    from lightning.fabric.utilities.load import _load_distributed_checkpoint
    from lightning.pytorch.utilities.consolidate_checkpoint import _format_checkpoint

    model, optimizer = libraries.trained()
    moments = get_optimizer_state_dict(model, optimizer)
    folder = tmp_path / "last.ckpt"
    dcp.save({"model": model.state_dict(), "optimizer_0": moments}, checkpoint_id=folder)
    rest = {"global_step": 9, "pytorch-lightning_version": "2.6.0", "best": torch.tensor(0.5)}
    torch.save(rest, folder / "meta.pt")
    expected = _format_checkpoint(_load_distributed_checkpoint(folder))
    assert described(surefoot.load(folder)) == described(expected)
    entry = checked(tmp_path)["last.ckpt"]
    assert (entry.summary.kind, entry.about.step) == ("Lightning", 9)
    libraries.assert_cuts_are_caught(folder)


@pytest.mark.parametrize("last", ["trainer_state.json", "random_states_0.pkl"])
def test_the_shares_in_trainers_and_accelerates_folders_are_joined(tmp_path, last):
    model, optimizer = libraries.trained()
    state = {"model": model.state_dict(), "optimizer": get_optimizer_state_dict(model, optimizer)}
    folder = tmp_path / "checkpoint-3"
    dcp.save({"model": state["model"]}, checkpoint_id=folder / "pytorch_model_fsdp_0")
    dcp.save({"optimizer": state["optimizer"]}, checkpoint_id=folder / "optimizer_0")
    (folder / last).write_text("{}") if last.endswith(".json") else torch.save({}, folder / last)
    loaded = surefoot.load(tmp_path)
    assert described(loaded["optimizer"]) == described(state["optimizer"])
    assert described(loaded["model"]) == described(state["model"])


def test_the_metadata_of_1024_ranks_is_within_the_limits(tmp_path):
    """It takes more instructions than any one pickle may, unless the shards are there."""
    metadata = cut_in_rows(tmp_path, torch.ones(1, 2), [0])
    [entry], [place] = metadata.state_dict_metadata.values(), metadata.storage_data.values()
    item = (tmp_path / place.relative_path).read_bytes()
    ranks, names = range(1024), [f"layers.{number}.weight" for number in range(30)]
    metadata.state_dict_metadata, metadata.storage_data = {}, {}
    for number, name in enumerate(names):
        chunks = [ChunkStorageMetadata(torch.Size([n, 0]), torch.Size([1, 2])) for n in ranks]
        size = torch.Size([1024, 2])
        metadata.state_dict_metadata[name] = dataclasses.replace(entry, size=size, chunks=chunks)
        for rank in ranks:
            metadata.storage_data[MetadataIndex(name, [rank, 0], rank)] = dataclasses.replace(
                place, relative_path=f"__{rank}_0.distcp", offset=number * len(item)
            )
    (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))
    for rank in ranks:
        (tmp_path / f"__{rank}_0.distcp").write_bytes(item * len(names))
    above, name = open_store(tmp_path).parent()
    reference = DCP.reference(above, name, Listing(open_store(tmp_path)))
    assert reference.open().read(names[-1:])[names[-1]].tolist() == [[1, 1]] * 1024
    for rank in ranks:
        os.truncate(tmp_path / f"__{rank}_0.distcp", 0)
    with pytest.raises(surefoot.SurefootError, match="over the limit of"):
        reference.open()


def test_shards_in_another_format_are_refused_but_are_not_damaged(tmp_path):
    writer = dcp.FileSystemWriter(tmp_path, serialization_format=SerializationFormat.SAFETENSORS)
    dcp.save({"step": 1, "a": torch.ones(9), "b": torch.ones(3)}, storage_writer=writer)
    assert checked(tmp_path) and not problem(tmp_path)
    with pytest.raises(surefoot.SurefootError, match=r"not in the format of `torch\.save`"):
        surefoot.load(tmp_path)
