import hashlib
import json
import pickle
import sys
from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.records import COMPRESS, framed, numbered, read, write
from support.runs import flip, python, warnings_in
from support.thresholds import set_thresholds

import surefoot


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """120 records in 10 files of every kind, and an empty one."""
    folder = tmp_path_factory.mktemp("shards")
    for n in range(10):
        compress = list(COMPRESS.values())[n % 3]
        (folder / f"f{n}").write_bytes(compress(framed(numbered(12, 12 * n))))
    (folder / "f5-empty").touch()
    return folder


@pytest.mark.portable
def test_stopping_twice_inside_the_second_shuffled_epoch(shards, tmp_path):
    options = {"shuffle": 32, "seed": 7, "epochs": 3}
    unbroken, joined = read(shards, **options), []
    for count in (137, 51, None):
        reader = surefoot.read_records(shards, **options)
        with surefoot.Run(tmp_path) as run:
            run.resume({"data": reader})
            joined += islice(reader, count)
            run.save(len(joined), {"data": reader})
    assert joined == unbroken
    epochs = [tuple(unbroken[n : n + 120]) for n in (0, 120, 240)]
    assert all(sorted(epoch) == sorted(numbered(120)) for epoch in epochs)
    assert len({*epochs, tuple(read(shards, shuffle=32, seed=8))}) == 4
    assert len(json.dumps(reader.state_dict())) < 400


@pytest.mark.portable
def test_the_order_that_saved_positions_rely_on_never_changes(shards):
    records = read(shards, shuffle=20, seed=2**40, epochs=2, worker=(1, 3))
    assert hashlib.sha256(b"".join(records)).hexdigest()[:16] == "f313fe5149d30107"


@settings(max_examples=20, derandomize=True)
@given(
    shuffle=st.sampled_from([0, 1, 5, 40, 1000]),
    workers=st.sampled_from([1, 2, 3, 13]),
    window_bytes=st.sampled_from([200, 1 << 30]),
    block=st.sampled_from([40, 150, 1 << 20]),
    step=st.integers(9, 50),
)
def test_workers_get_each_record_once_and_resume_anywhere(
    shards, shuffle, workers, window_bytes, block, step
):
    everything = []
    with pytest.MonkeyPatch.context() as patch:
        set_thresholds(patch, shuffle_window_bytes=window_bytes)
        for worker in range(workers):
            options = {"shuffle": shuffle, "epochs": 2, "worker": (worker, workers)}
            unbroken, joined = read(shards, **options), []
            everything += unbroken
            reader = surefoot.read_records(shards, **options)
            with pytest.MonkeyPatch.context() as small:
                set_thresholds(small, record_block_bytes=block)
                set_thresholds(small, record_span_bytes=block)
                while more := list(islice(reader, step)):
                    joined += more
                    state = json.loads(json.dumps(reader.state_dict()))
                    reader = surefoot.read_records(shards, **options)
                    reader.load_state_dict(state)
            assert joined == unbroken
    assert sorted(everything) == sorted(numbered(120) * 2)


@pytest.mark.parametrize("shuffle", [0, 4])
def test_resuming_counts_each_skipped_record_once(tmp_path, shuffle):
    path = write(tmp_path / "f", numbered(20))
    for number in (3, 4, 19):
        flip(path, len(framed(numbered(number))) + 12)
    reader = surefoot.read_records(path, shuffle=shuffle, skip_damaged=3, epochs=2)
    joined = []
    while record := next(reader, None):
        joined.append(record)
        reader = pickle.loads(pickle.dumps(reader))
    assert joined == read(path, shuffle=shuffle, skip_damaged=3, epochs=2)
    assert len(joined) == 34


@pytest.mark.parametrize("shuffle", [0, 8])
def test_a_workers_batches_resume_through_a_run_past_damage(tmp_path, shuffle):
    write(tmp_path / "data" / "f", [{"n": n} for n in range(45)], shard_records=15)
    for path, offset in ((tmp_path / "data/f-00001", 1), (tmp_path / "data/f-00002", -1)):
        flip(path, offset)
    options = {"shuffle": shuffle, "epochs": 2, "worker": (1, 2), "skip_damaged": 2}

    def batches():
        return surefoot.read_examples(tmp_path / "data", {"n": int}, batch_size=5, **options)

    joined = []
    while True:
        with surefoot.Run(tmp_path / "run") as run:
            run.resume(state := {"data": batches()})
            if (batch := next(state["data"], None)) is None:
                break
            joined.append(batch["n"].tolist())
            run.save(len(joined), state)
    assert joined == [batch["n"].tolist() for batch in batches()]
    assert sorted(n for batch in joined for n in batch) == sorted(
        [*range(16, 30), *range(31, 44, 2)] * 2
    )


def test_a_position_is_refused_by_a_different_reader(shards):
    state = surefoot.read_records(shards, shuffle=9).state_dict()
    for paths, options, word in [
        (shards, {"shuffle": 8}, "shuffle was"),
        (shards, {"shuffle": 9, "seed": 1}, "seed was"),
        (shards, {"shuffle": 9, "worker": (0, 2)}, "worker was"),
        (shards / "f?", {"shuffle": 9}, "files was"),
    ]:
        with pytest.raises(surefoot.MismatchError, match=word):
            surefoot.read_records(paths, **options).load_state_dict(state)
    for broken in ({}, None, {**state, "taken": -1}, {**state, "cursors": [[0, 0, 0]]}):
        with pytest.raises(surefoot.MismatchError, match="not the state"):
            surefoot.read_records(shards, shuffle=9).load_state_dict(broken)


def test_looping_over_a_finished_reader_draws_a_warning(shards, caplog):
    reader = surefoot.read_records(shards)
    assert (len(list(reader)), warnings_in(caplog)) == (120, [])
    assert list(reader) == []
    assert "pass epochs" in warnings_in(caplog)[0]


@pytest.mark.filterwarnings("ignore")
def test_data_loaders(shards):
    from torch.utils.data import DataLoader
    from torchdata.stateful_dataloader import StatefulDataLoader

    def loader(cls, rank=0, workers=2):
        reader = surefoot.read_records(shards, shuffle=16, worker=(rank, 2))
        return cls(reader, batch_size=4, num_workers=workers)

    ranks = [list(loader(DataLoader, 0)), list(loader(DataLoader, 1, workers=0))]
    assert sorted(r for rank in ranks for batch in rank for r in batch) == sorted(numbered(120))

    first, second = loader(StatefulDataLoader), loader(StatefulDataLoader)
    head = list(islice(first, 5))
    second.load_state_dict(first.state_dict())
    assert head + list(second) == ranks[0]

    for workers in (1, 2):
        next(iter(lent := loader(DataLoader, workers=workers)))
        with pytest.raises(surefoot.SurefootError, match="StatefulDataLoader"):
            lent.dataset.state_dict()

    begun = loader(DataLoader)
    next(begun.dataset)
    with pytest.raises(surefoot.MismatchError, match="partway"):
        list(begun)


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak memory")
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_memory_does_not_grow_with_a_file_ten_times_larger(tmp_path, compression):
    piece = COMPRESS[compression](framed([bytes(984)] * 1000))
    (tmp_path / "1").write_bytes(piece * 10)
    (tmp_path / "2").write_bytes(piece * 100)
    code = """
        import sys, tracemalloc
        from surefoot import read_records
        for path in sys.argv[1:]:
            tracemalloc.start()
            count = sum(1 for _ in read_records(path, shuffle=1000))
            print(count, tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
    """
    done = python(code, tmp_path / "1", tmp_path / "1", tmp_path / "2")
    (tmp_path / "2").unlink()
    *_, few, small, many, large = map(int, done.stdout.split())
    assert (few, many) == (10_000, 100_000), done.stderr
    assert large < small * 1.1
