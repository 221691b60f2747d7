import copy
import dataclasses
import os
import random
import subprocess
import sys
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.states import Holder, InMemory, checkpoint_of, mismatch, round_trip, save, uncopied

import surefoot
from surefoot import DamagedError, SurefootError

pytestmark = pytest.mark.portable

Point = namedtuple("Point", "x y")


@dataclasses.dataclass(frozen=True)
class Frozen:
    weights: np.ndarray
    step: int = 0


@dataclasses.dataclass
class Progress:
    epoch: int = 0
    best: float = float("inf")


# fmt: off
PLAIN = [
    None, True, 0, -0.0, 1.0, 0.1, 2**53, -(2**127), float("inf"), float("-inf"), float("nan"),
    complex(1, float("inf")), "", "\ud800 \0 é", b"", b"\0\xff\0", b"\1" * 5000, range(1, 9, 2),
    np.float32(0.1), np.float64("nan"), np.uint64(2**64 - 1), np.bool_(True), np.complex64(1j),
    np.datetime64("2020-01-02"), [], (), {}, {3}, frozenset([(1, "a")]), [1, (2.0, [None])],
    {1: "a", "1": "b", 1.5: 0, (1, (2,)): 0, None: 0, b"k": 0, False: 0, np.int8(7): 0},
    {"kind": "tensor", "name": "x"}, OrderedDict(b=1, a=2), Counter({30: 2, 80: 1}),
    defaultdict(list, a=[1]), deque([1, 2], maxlen=3), Point(1, [2]), Progress(3, 0.5),
]
# fmt: on


@pytest.mark.parametrize("value", PLAIN, ids=lambda value: ascii(value)[:30])
def test_plain_values_keep_their_types(value):
    assert repr(round_trip(value)) == repr(value)
    assert repr(round_trip({"v": value}, {"v": None})["v"]) == repr(value)
    assert repr(round_trip({"v": value}, {"v": copy.deepcopy(value)})["v"]) == repr(value)


def test_an_integer_too_long_to_print():
    assert round_trip({10**5000: np.ones(1), "n": -(10**5000)})["n"] == -(10**5000)


texts = st.text(st.sampled_from("a/~2\0\ud800\\%1"), max_size=3)
keys = texts | st.integers(0, 2) | st.sampled_from(["__metadata__", "value", None, b"\xff"])
trees = st.recursive(
    st.floats() | st.integers() | texts | st.builds(np.full, st.integers(0, 2), st.integers(0, 99)),
    lambda inner: st.lists(inner, max_size=3) | st.tuples(inner) | st.dictionaries(keys, inner),
    max_leaves=12,
)


@given(trees)
@settings(derandomize=True, deadline=None, database=None, max_examples=150)
def test_any_tree_comes_back_under_usable_names(tree):
    stored = checkpoint_of(tree)
    assert repr(stored.load()) == repr(tree)
    assert repr(stored.load(copy.deepcopy(tree))) == repr(tree)
    assert all(name.encode() and "\0" not in name for name in stored.tensors)


def test_tensor_names():
    a = np.zeros(1)
    state = {"a": {"b": a, 1: [a]}, "a/b": a, "\0": a, "": a, "__metadata__": a, "p": Point(a, 0)}
    state["_CHECKPOINTABLE_OBJECT_GRAPH"] = a
    assert list(uncopied(state).tensors) == [
        *("a/b", "a/1/0", "a/b~2", "\\x00", "value", "__metadata__~2", "p/x"),
        "_CHECKPOINTABLE_OBJECT_GRAPH~2",
    ]


def test_the_tree_is_detached():
    state = {"history": [1.0], "object": Holder(seen=[2])}
    captured = uncopied(state)
    state["history"].append(9)
    state["object"].state["seen"].append(9)
    assert save(captured).load() == {"history": [1.0], "object": {"seen": [2]}}


@pytest.mark.parametrize(
    "value",
    [
        object(),
        len,
        Holder,
        type("Remote", (type(Path()),), {})("s3://b"),
        {len: 1},
        np.array([{}], object),
        np.zeros(1, [("a", object)]),
        np.ma.array([1], mask=[True]),
        random.SystemRandom(),
    ],
)
def test_an_unsupported_value_is_named(value):
    with pytest.raises(SurefootError, match="'outer/1'") as caught:
        checkpoint_of({"outer": [0, value]})
    assert isinstance(caught.value, TypeError)


def test_cycles_and_deep_nesting_are_refused():
    loop = []
    loop += [loop, loop]
    with pytest.raises(TypeError, match=r"'a/0'.*contains itself"):
        checkpoint_of({"a": loop})
    with pytest.raises(TypeError, match="contains itself"):
        round_trip({"a": []}, {"a": loop})
    deep = np.ones(1)
    for _ in range(64):
        deep = {"k": deep}
    assert repr(round_trip(deep, copy.deepcopy(deep))) == repr(deep)
    with pytest.raises(TypeError, match="more than 64 deep"):
        checkpoint_of([deep])


def test_what_is_mutable_is_filled_in_place():
    weights, history, progress = np.zeros(2), [], Progress()
    target = {"f": Frozen(weights), "h": history, "p": progress, "t": Point(0, 0), "step": 0}
    frozen = target["f"]
    saved = {"f": Frozen(np.ones(2), 4), "h": [3, 2], "p": Progress(1, 2), "t": Point(5, 6)}
    assert round_trip({**saved, "step": 7}, target) is target
    assert (weights.tolist(), history, progress) == ([1, 1], [3, 2], Progress(1, 2))
    assert (type(target["f"]), target["f"].step, frozen.step) == (Frozen, 4, 0)
    assert (type(target["t"]), target["t"], target["step"]) == (Point, (5, 6), 7)


def test_a_mismatch_lists_everything_and_changes_nothing():
    ones = np.ones(2)
    stored = save({"ok": ones, "m": {"shape": ones, "dtype": ones, "old": ones}, "l": [ones] * 2})
    inner = {"shape": np.zeros(3), "dtype": np.zeros(2, "f4"), "new": np.zeros(2)}
    target = {"ok": np.zeros(2), "m": inner, "l": [np.zeros(2)], "stpe": 0}
    assert mismatch(stored, target).splitlines()[1:-1] == [
        "  'stpe': not in the checkpoint",
        "  'm/new': not in the checkpoint",
        "  'm/shape': saved float64[2], but the target is float64[3]",
        "  'm/dtype': saved float64[2], but the target is float32[2]",
        "  'm/old': saved float64[2], not in the target",
        "  'l/1': saved float64[2], not in the target",
    ]
    assert not target["ok"].any()


@pytest.mark.parametrize(
    ("saved", "target"),
    [
        (np.ones(2), 0),
        ([np.ones(1)], {"a": np.ones(1)}),
        (1.5, np.array(0)),
        (300, np.array(0, "u1")),
        (1e300, np.array(0, "f4")),
        ("1", np.array(0)),
        (1, np.zeros(1)),
        (Point(1, 2), Progress()),
        (Holder(), Holder(w=np.ones(1))),
        (Holder(w=np.ones(2)), Holder(w=np.ones(1))),
        (5, Holder(a=1)),
        ((1, 2), random.Random(0)),
        (np.random.default_rng(0), np.random.Generator(np.random.PCG64DXSM(0))),
    ],
)
def test_what_does_not_fit(saved, target):
    assert "'v" in mismatch(save({"v": saved}), {"v": target})


def test_only_what_the_target_asks_for_is_read():
    stored = save({"a": np.ones(1), "b": np.ones(1), "c": np.ones(1)})
    assert list(stored.load({"c": np.zeros(1), "a": np.zeros(1)})) == ["c", "a"]
    assert stored.reads == [["a", "c"]]


def test_damage_leaves_the_target_alone():
    stored = save({"step": 3, "w": np.ones(1)})

    def read(names):
        raise DamagedError("checksum")

    stored.read = read
    target = {"step": 0, "w": np.zeros(1)}
    with pytest.raises(DamagedError, match="checksum"):
        stored.load(target)
    assert target == {"step": 0, "w": 0}


def test_a_scalar_matches_a_0d_array():
    target = {"a": 0, "b": np.array(0, "f4"), "c": np.int8(0)}
    round_trip({"a": np.array(3), "b": 0.1, "c": np.array(5, "i1")}, target)
    assert repr(target) == repr({"a": 3, "b": np.array(0.1, "f4"), "c": np.int8(5)})


def test_plain_containers_take_the_saved_length():
    saved = {"loss": [3.0, 2.0], "n": Counter(a=2), "d": {"x": [1]}, "arrays": [np.ones(1)]}
    target = {"loss": [9.0] * 5, "n": Counter(z=1), "d": defaultdict(lambda: 7), "arrays": []}
    assert round_trip(saved, target) == saved
    assert target["d"]["unseen"] == 7


def test_an_object_may_have_grown():
    saved = Holder(seen=[np.ones(2)], mean=np.ones(3), rows=np.ones((2, 4)), new={"a": 1}, log=[1])
    target = Holder(seen=[], mean=0, rows=np.empty((0, 4)), log=[5, 6])
    assert round_trip(saved, target) is target
    assert repr(target.state) == repr(saved.state)


def test_an_object_and_its_state_dict_are_interchangeable():
    assert round_trip({"o": {"a": 1}}, {"o": Holder(a=0)})["o"].state == {"a": 1}
    assert round_trip({"o": Holder(a=1)}, {"o": {"a": 0}}) == {"o": {"a": 1}}


def test_an_object_that_refuses_is_named():
    target = Holder()
    target.load_state_dict = lambda state: state["absent"]
    with pytest.raises(SurefootError, match="Holder at 'o' refused"):
        round_trip({"o": Holder()}, {"o": target})


@pytest.mark.parametrize(
    "make",
    [
        random.Random,
        np.random.default_rng,
        np.random.RandomState,
        lambda seed: np.random.RandomState(np.random.PCG64(seed)),
        lambda seed: np.random.Generator(np.random.MT19937(seed)),
        lambda seed: np.random.Generator(np.random.Philox(seed)),
        lambda seed: np.random.Generator(np.random.SFC64(seed)),
        lambda seed: random.seed(seed) or random,
        lambda seed: np.random.seed(seed) or np.random,
    ],
)
def test_generators_go_on_with_the_same_draws(make):
    def draw(generator):
        return (getattr(generator, "gauss", None) or generator.normal)(0, 1)

    generator = make(1)
    draw(generator)  # Leaves the second of a pair cached.
    stored = checkpoint_of({"rng": generator})
    expected = [draw(generator) for _ in range(3)]
    other = make(2)
    stored.load({"rng": other})
    assert [draw(other) for _ in range(3)] == expected


@pytest.mark.parametrize("seed", [None, 0, np.arange(3)])
def test_a_generator_spawns_the_children_that_it_would_have(seed):
    def child(generator):  # `Generator.spawn` does this, from NumPy 1.25 on.
        return np.random.default_rng(generator.bit_generator._seed_seq.spawn(1)[0])

    generator = child(np.random.default_rng(seed))
    child(generator)
    back = save([generator]).load([np.random.default_rng()])[0]
    assert child(back).random() == child(generator).random()

    save([generator.bit_generator.state]).load([back])  # This has no seed sequence.
    assert child(back).random() == child(generator).random()


def test_get_state_tuples():
    python, numpy = random.Random(1), np.random.RandomState(1)
    stored = checkpoint_of([python.getstate(), numpy.get_state()])
    expected = python.random(), numpy.rand()
    python.setstate(stored.load()[0])
    numpy.set_state(stored.load()[1])
    assert (python.random(), numpy.rand()) == expected
    stored.load([python, numpy])
    assert (python.random(), numpy.rand()) == expected


def test_a_checkpoint_of_tensorflows():
    def stored():
        return InMemory(None, {"dense/kernel": np.ones(2), "step": np.array(7), "x": np.ones(1)})

    assert list(stored().load()) == ["dense/kernel", "step", "x"]
    nested = stored().load({"dense": {"kernel": np.zeros(2)}, "step": 0})
    assert (nested["dense"]["kernel"].tolist(), nested["step"]) == ([1, 1], 7)
    assert stored().load({"dense/kernel": np.zeros(2)})["dense/kernel"].tolist() == [1, 1]
    message = mismatch(stored(), {"dense": {"bias": np.zeros(2), "kernel": np.zeros(3)}})
    assert "'dense/bias': not in" in message and "'dense/kernel': saved float64[2]" in message


@pytest.mark.parametrize(
    "tree",
    [
        {},
        {"kind": 3},
        {"kind": "tensor", "name": "absent"},
        {"kind": "tensor", "name": "t", "dtype": "O"},
        {"kind": "tensor", "name": "t", "dtype": "[('a', 'O')]"},
        {"kind": "tensor", "name": "t", "dtype": "[unclosed"},
        {"kind": "tensor", "name": "t", "dtype": "int16"},
        {"kind": "tensor", "name": "t", "strings": "f4"},
        {"kind": "tensor", "name": "s", "strings": "str"},
        {"kind": "numpy", "value": ["object", "AAAAAAAAAAA="]},
        {"kind": "int", "value": "z"},
        {"kind": "dict", "keys": ["a"], "items": []},
        {"kind": "dict", "keys": [[1]], "items": [1]},
        {"kind": "tuple", "items": "abc"},
        {"kind": "deque", "items": [], "maxlen": -1},
        {"kind": "dataclass", "name": "A", "keys": ["a=print()"], "items": [1]},
        {"kind": "object", "type": 1, "state": 1},
    ],
)
def test_a_malformed_tree_is_damage(tree):
    with pytest.raises(DamagedError, match="ckpt-1"):
        InMemory(tree, {"t": np.zeros(8, "u1"), "s": np.array([b"\xff"], object)}).load()


def test_a_stored_tree_too_deep_is_damage():
    stored = InMemory([], {})
    for _ in range(5000):
        stored.tree = [stored.tree]
    with pytest.raises(DamagedError, match="too deeply"):
        stored.load()


def test_an_unknown_kind_is_not_damage():
    with pytest.raises(SurefootError, match="Upgrade") as caught:
        InMemory([{"kind": "hologram"}], {}).load()
    assert not isinstance(caught.value, DamagedError)


def test_no_framework_is_imported(tmp_path):
    code = (
        "import sys, numpy, collections, surefoot\n"
        "with surefoot.Run(sys.argv[1]) as run:\n"
        "    run.save(1, collections.OrderedDict(a=numpy.ones(1)))\n"
        "assert not {'torch', 'keras', 'tensorflow', 'jax', 'ml_dtypes'} & set(sys.modules)"
    )
    env = {**os.environ, "PYTHONPATH": str(Path(surefoot.__file__).parents[1])}
    command = [sys.executable, "-c", code, str(tmp_path)]
    done = subprocess.run(command, env=env, input=b"", capture_output=True)
    assert done.returncode == 0, done.stderr
