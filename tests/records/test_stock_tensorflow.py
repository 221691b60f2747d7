import json
from itertools import islice

import numpy as np
import pytest
from support.records import COMPRESS, numbered, read, write

import surefoot

OURS = {"string": "bytes", "float32": "float32", "int64": "int64"}


@pytest.fixture(scope="module")
def tf():
    import tensorflow

    return tensorflow


def types_in(features):
    kinds = {name: feature.WhichOneof("kind") for name, feature in features}
    names = {"bytes_list": "string", "float_list": "float32", "int64_list": "int64"}
    return {name: names[kind] for name, kind in kinds.items() if kind}


def lists(value):
    return [lists(item) for item in value] if isinstance(value, list) else value.tolist()


def test_the_corpus_parses_as_in_tensorflow(tf, corpus):
    entries = json.loads((corpus / "expected.json").read_text(encoding="utf-8"))["records"]
    entries = [entry for entry in entries if "example" in entry["kind"]]
    assert entries
    for entry in entries:
        path = corpus / entry["path"]
        records, context, steps = read(path), {}, {}
        for message in map(tf.train.SequenceExample.FromString, records):
            context |= types_in(message.context.feature.items())
            for name, each in message.feature_lists.feature_list.items():
                steps |= types_in((name, feature) for feature in each.feature)
        specs = [
            {k: tf.io.RaggedFeature(t) for k, t in kinds.items()} for kinds in (context, steps)
        ]
        parsed = tf.io.parse_sequence_example(records, *specs)
        expected = {k: v.to_list() for k, v in (parsed[0] | parsed[1]).items()}
        features = {k: (OURS[t], None, []) for k, t in context.items()}
        features |= {k: (OURS[t], (None, None), []) for k, t in steps.items()}
        for spec in (features, None):
            (batch,) = surefoot.read_examples(path, spec, batch_size=len(records))
            singles = list(islice(surefoot.read_examples(path, spec), 100))
            for name, rows in expected.items():
                ours = batch[name] + [single.get(name) for single in singles]
                ours = [[] if row is None else lists(row) for row in ours]
                assert ours == rows + rows[:100], (path, name)


@pytest.mark.parametrize("compression", COMPRESS)
def test_each_reads_what_the_other_writes(tf, tmp_path, compression):
    kind = (compression or "").upper()
    with tf.io.TFRecordWriter(str(tmp_path / "theirs"), kind) as writer:
        for record in numbered(50):
            writer.write(record)
    assert read(tmp_path / "theirs") == numbered(50)

    row = {"i": [-(2**63), 7], "f": np.float32([1.5, np.inf]), "b": ["é", b"\0"], "none": []}
    row |= {"empty": np.empty(0, np.float32), "": 1}  # A bad entry spoils the whole record.
    write(tmp_path / "ours" / "f", [row] * 5, compression=compression, shard_records=2)
    write(tmp_path / "ours" / "empty", [], compression=compression)
    everything = [str(path) for path in (tmp_path / "ours").iterdir()]  # The counts too.
    dataset = tf.data.TFRecordDataset(everything, kind)
    types = {"i": "int64", "f": "float32", "b": "string", "none": "int64", "empty": "float32"}
    spec = {name: tf.io.VarLenFeature(dtype) for name, dtype in types.items()}
    parsed = [tf.io.parse_single_example(record, spec) for record in dataset]
    expected = [[-(2**63), 7], [1.5, np.inf], ["é".encode(), b"\0"], [], []]
    assert [[p[name].values.numpy().tolist() for name in types] for p in parsed] == [expected] * 5


def test_a_tf_data_iterator_is_resumed_or_refused_when_saved(tf, tmp_path):
    used, fresh = iter(tf.data.Dataset.range(20)), iter(tf.data.Dataset.range(20))
    for _ in range(7):
        next(used)
    with surefoot.Run(tmp_path) as run:
        try:
            run.save(1, {"data": used}).result()
        except TypeError as error:
            assert "data" in str(error)
            assert surefoot.checkpoints(tmp_path) == []
        else:
            assert next(surefoot.load(tmp_path, {"data": fresh})["data"]) == 7
