"""What a training script holds comes back as it was, or `save` says what does not."""

import argparse
import collections
import dataclasses
import datetime as dt
import enum
import functools
import pathlib
import sys
import types
from typing import NamedTuple, Optional

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.commands import command  # noqa: F401
from support.runs import python, warnings_in
from support.states import checkpoint_of, round_trip, save, uncopied

import surefoot

pytestmark = pytest.mark.portable


class Phase(enum.Enum):
    WARMUP = "warmup"
    DECAY = ("decay", 2)


class Level(enum.IntEnum):
    EASY = 1
    HARD = 2


class Part(enum.Flag):
    HEAD = 1
    BODY = 2


class Transition(NamedTuple):
    action: object
    reward: object


@dataclasses.dataclass
class Episode:
    action: object
    reward: object = None


@dataclasses.dataclass
class Stopper:
    patience: int = 3

    def __post_init__(self):
        self.bad_epochs = 0


@dataclasses.dataclass(frozen=True)
class Touchy:
    __slots__ = ("action", "seen")
    action: int
    calls = []  # noqa: RUF012

    def __new__(cls, *args):
        cls.calls.append("new")
        return super().__new__(cls)

    def __post_init__(self):
        self.calls.append("init")
        object.__setattr__(self, "seen", 1)


class Text(str):
    pass


SETTINGS = [
    (argparse.Namespace(lr=0.1, name="a"), argparse.Namespace(lr=0.5, name="b")),
    (types.SimpleNamespace(out=pathlib.Path("a")), types.SimpleNamespace(out=None)),
    (pathlib.Path("data/train"), pathlib.Path("data")),
    (pathlib.PureWindowsPath("C:/data"), None),
    (Phase.DECAY, Phase.WARMUP),
    (Level.HARD, Level.EASY),
    (Part.HEAD | Part.BODY, Part.HEAD),
    ({Phase.WARMUP: 0.1, dt.date(2024, 1, 2): {Level.HARD}}, {}),
    (dt.datetime(2024, 1, 2, 3, 4, 5, 6), dt.datetime(2025, 1, 1)),
    (dt.datetime(2024, 1, 2, tzinfo=dt.timezone(dt.timedelta(hours=1), "CET")), None),
    ([dt.timedelta(-1, 2, 3), dt.time(1, 2, fold=1)], [dt.timedelta()]),
]


@pytest.mark.parametrize(("saved", "fresh"), SETTINGS)
def test_an_everyday_setting_resumes(saved, fresh, caplog):
    back = round_trip({"setting": saved}, {"setting": fresh})["setting"]
    assert (type(back), back, repr(back)) == (type(saved), saved, repr(saved))
    assert warnings_in(caplog) == []


def test_the_released_form_of_each_setting_opens(command):  # noqa: F811
    folder = pathlib.Path(__file__).parents[1] / "fixtures/format-1-settings"
    back = surefoot.load(folder, {"settings": [], "stopper": Stopper()})
    assert back["settings"] == [saved for saved, _ in SETTINGS]
    assert back["stopper"].bad_epochs == 2
    assert command("show", folder, "--json").json["values"]["settings/4"] == "Phase.DECAY"


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no list of zones")
def test_a_time_keeps_its_zone():
    import zoneinfo

    moment = dt.datetime(2024, 10, 27, 2, 30, fold=1, tzinfo=zoneinfo.ZoneInfo("Europe/Paris"))
    assert repr(round_trip(moment)) == repr(moment)


def test_a_flag_that_the_script_has_gained_stays():
    back = round_trip([argparse.Namespace(a=1, b=2)], [argparse.Namespace(a=0, c=3)])
    assert back == [argparse.Namespace(a=1, b=2, c=3)]


def test_a_member_that_the_enum_has_lost_is_a_mismatch():
    def phases(names):
        return enum.Enum("Stage", names)

    with pytest.raises(surefoot.MismatchError, match="enum lacks"):
        round_trip([phases("a b").b], [phases("a").a])
    target = phases("b a").a
    assert round_trip([phases("a b").b], [target]) == [type(target).b]


def test_an_omegaconf_config_resumes():
    omegaconf = pytest.importorskip("omegaconf").OmegaConf
    saved = omegaconf.create({"lr": 0.1, "twice": "${lr}", "model": {"widths": [8, 4, 2]}})
    live = omegaconf.create({"lr": 0.5, "gone": 1, "model": {"widths": [2, 2]}})
    omegaconf.set_struct(live, True)
    omegaconf.set_readonly(live, True)
    assert round_trip([saved], [live])[0] is live and omegaconf.is_readonly(live)
    assert omegaconf.to_container(live) == omegaconf.to_container(saved)
    assert repr(round_trip([saved], [None])) == repr([saved])
    assert type(round_trip([saved], [])[0]) is type(saved)
    typed = omegaconf.structured(Stopper(9))
    assert omegaconf.to_object(round_trip(omegaconf.structured(Stopper(5)), typed)) == Stopper(5)


@dataclasses.dataclass
class Stage:
    epochs: int = 1


@dataclasses.dataclass
class Recipe:
    last: Optional[Stage] = None
    stages: list[Stage] = dataclasses.field(default_factory=list)
    named: dict[str, Stage] = dataclasses.field(default_factory=dict)


def test_a_structured_config_gains_the_parts_that_it_lacks():
    omegaconf = pytest.importorskip("omegaconf").OmegaConf
    recipe = Recipe(Stage(2), [Stage(3), Stage(4)], {"a.b": Stage(5)})
    back = round_trip(omegaconf.structured(recipe), omegaconf.structured(Recipe))
    assert omegaconf.to_object(back) == recipe
    saved, live = (omegaconf.create({"betas": (each, 0.5)}).betas for each in (0.9, 0.1))
    assert round_trip([saved], [live]) == [saved]


def test_none_in_the_target_takes_an_object_as_it_was_stored():
    torch = pytest.importorskip("torch")
    model = torch.nn.Linear(2, 3)
    state = {"model": model, "rng": torch.Generator(), "other": np.zeros(4)}
    back = round_trip(state, {"model": None, "rng": None})
    assert list(back) == ["model", "rng"] and list(back["model"]) == ["weight", "bias"]
    assert back["model"]["weight"].tolist() == model.weight.tolist()


@pytest.mark.parametrize("name", ["bad_epochs", "set_later"])
@pytest.mark.parametrize("is_top", [False, True])
def test_a_dataclass_attribute_that_is_no_field_comes_back(name, is_top):
    setattr(stopper := Stopper(), name, 2)
    back = round_trip(stopper, Stopper()) if is_top else round_trip([stopper], [Stopper()])[0]
    assert vars(back) == vars(stopper)


def test_such_attributes_may_be_arrays_that_grow_or_objects(caplog):
    saved, live = Stopper(), Stopper()
    vars(saved).update(same=np.ones(2), grown=np.ones(3), rng=np.random.default_rng(1))
    vars(live).update(same=np.zeros(2), grown=np.ones(0), rng=np.random.default_rng(2), new=1)
    saved.lost, same = np.random.default_rng(3), live.same
    round_trip(saved, live)
    assert live.same is same and same.sum() == 2 and live.grown.sum() == 3 and live.new == 1
    assert live.rng.random() == saved.rng.random()
    [warning] = warnings_in(caplog)
    assert "'lost' is not loaded" in warning


def test_one_that_cannot_be_saved_is_named_once_and_left_out(tmp_path, caplog):
    stoppers = [Stopper(patience) for patience in range(12)]
    for each in stoppers:
        each.on_stop, each.everyone, each.half = print, stoppers, [np.ones(2), print]
    with surefoot.Run(tmp_path) as run:
        saved = [run.save(step, stoppers).result() for step in (1, 2)]
    assert [each.split("'")[3] for each in warnings_in(caplog)] == ["on_stop", "everyone", "half"]
    assert saved[1].tensors == {} and saved[1].load([]) == stoppers


def test_records_that_all_refer_to_each_other_are_saved_in_good_time():
    stoppers = [Stopper(patience) for patience in range(30)]
    for each in stoppers:
        vars(each).update({f"peer{n}": peer for n, peer in enumerate(stoppers)})
    assert round_trip(stoppers[0], Stopper()).peer1.patience == 1


@pytest.mark.parametrize("length", [0, 1])
def test_a_buffer_of_records_that_hold_objects_loads_without_those(length, caplog):
    def buffer(length):
        return [
            with_attributes(Stopper(n), {"rng": np.random.default_rng()}) for n in range(length)
        ]

    target = [Stopper(9)] * length
    assert round_trip(buffer(3), target) == buffer(3) and target[2].bad_epochs == 0
    assert sum("rng'" in each for each in warnings_in(caplog)) == 1 + length


def test_a_live_attribute_that_could_not_be_saved_is_not_replaced(caplog):
    saved = with_attributes(Stopper(), {"hooks": [], "writer": None})
    live = with_attributes(Stopper(), {"hooks": [print], "writer": sys.stdout})
    round_trip(saved, live)
    assert (live.hooks, live.writer, len(warnings_in(caplog))) == ([print], sys.stdout, 2)


def test_an_attribute_is_a_field_itself_only_if_it_was_saved_so():
    def episode(value, is_shared):
        made = Episode(np.full(2, value))
        return with_attributes(made, {"best": made.action if is_shared else np.full(2, -value)})

    for target in [episode(0, True)], [episode(0, False)], [], None:
        [back] = round_trip([episode(1, True)], target)
        assert back.best is back.action and back.action.tolist() == [1, 1]
    back = round_trip(episode(1, False), episode(0, True))
    assert (back.action.tolist(), back.best.tolist()) == ([1, 1], [-1, -1])


def test_a_large_attribute_that_many_records_share_is_not_saved_for_each(caplog):
    shared = {"table": np.ones(1 << 20, np.uint8), "shape": (3, 4)}
    inner = [with_attributes(Stopper(), shared) for _ in range(100)]
    checkpoint = checkpoint_of(with_attributes(Stopper(), {"inner": inner}))
    [warning] = warnings_in(caplog)
    assert "'table'" in warning and 0 < len(checkpoint.tensors) <= 16
    assert [each.shape for each in checkpoint.load(Stopper()).inner] == [(3, 4)] * 100


def test_an_object_in_an_attribute_loads_beside_a_list_that_has_grown():
    def stopper(seed, losses):
        return with_attributes(Stopper(), {"parts": [np.random.default_rng(seed), losses]})

    generator, losses = round_trip(stopper(1, [3, 2]), stopper(2, [])).parts
    assert (generator.random(), losses) == (np.random.default_rng(1).random(), [3, 2])


def test_a_cached_property_does_not_outlast_a_load():
    @dataclasses.dataclass
    class Size:
        width: int
        area = functools.cached_property(lambda self: self.width**2)

    assert (live := Size(2)).area == 4 and round_trip(Size(3), live).area == 9


def test_what_a_containers_subclass_adds_is_named(caplog):
    @dataclasses.dataclass
    class Output(dict):
        loss: float = 0.5

    (output := Output()).update(loss=0.5, logits=1)
    checkpoint_of([with_attributes(Ring(), {"_position": 7, "log": print}), output])
    assert [each.split("'")[3] for each in warnings_in(caplog)] == ["log", "logits"]


class Ring(list):
    pass


@pytest.mark.parametrize(
    "make",
    [
        Ring,
        lambda items: type("Recent", (collections.deque,), {})(items, 5),
        lambda items: type("Slotted", (list,), {"__slots__": ("position", "sums", "best")})(items),
        lambda items: Labelled(enumerate(items)),
        lambda items: collections.OrderedDict(enumerate(items)),
        lambda items: type("Groups", (collections.defaultdict,), {})(list, enumerate(items)),
    ],
)
def test_the_attributes_of_a_subclass_of_list_or_dict_come_back(make, caplog):
    saved, target = make([[5], [6]]), make([])
    saved.position, saved.sums, saved.best = 2, np.arange(3), saved[1]
    target.position = 0
    checkpoint = checkpoint_of({"replay": saved})
    checkpoint.load({"replay": target})
    made = checkpoint.load({"replay": None})["replay"]
    assert type(made).__name__ == type(saved).__name__
    for back in target, made, checkpoint.load()["replay"]:
        assert (back, back.position, back.sums.tolist()) == (saved, 2, [0, 1, 2])
        assert back.best is back[1]
    assert not warnings_in(caplog)


def test_attributes_that_are_a_dicts_own_items_are_stored_once():
    class Config(dict):
        def __init__(self, **items):
            super().__init__(items)
            self.__dict__ = self

    checkpoint = checkpoint_of({"config": Config(rate=0.5, weights=np.ones(2))})
    assert list(checkpoint.tensors) == ["config/weights"]
    assert checkpoint.load({"config": Config(rate=1, weights=np.zeros(2))})["config"].rate == 0.5


def test_an_attribute_of_a_list_may_be_an_object(caplog):
    saved, target = (with_attributes(Ring([n]), {"rng": np.random.default_rng(n)}) for n in (1, 2))
    checkpoint = checkpoint_of([saved])
    assert checkpoint.load([target])[0].rng.random() == saved.rng.random()
    assert checkpoint.load([[]]) == [[1]]
    assert "'0/rng' is not loaded" in caplog.text


def test_a_checkpoint_without_such_attributes_still_loads():
    del (old := Stopper(5)).bad_epochs
    assert vars(round_trip(old, Stopper())) == {"patience": 5, "bad_epochs": 0}


@pytest.mark.parametrize("container", [list, collections.deque])
@pytest.mark.parametrize("record", [Transition, Episode])
@pytest.mark.parametrize("is_first_release", [False, True])
def test_an_empty_replay_buffer_is_filled_with_the_users_own_class(
    container, record, is_first_release
):
    buffer = container([record(0, 0.5), record(1, -1.0)])
    stored = save([buffer])
    for node in stored.tree[0] if container is list else stored.tree[0]["items"]:
        if is_first_release:
            del node["class"]
    [back] = stored.load([container()])
    assert [type(item) for item in back] == [record, record] and back == buffer


def test_none_of_the_users_code_is_run_to_make_one():
    @dataclasses.dataclass
    class Local:
        inner: Touchy

    buffer = [Local(Touchy(4))]
    Touchy.calls.clear()
    assert round_trip({"buffer": buffer}, {"buffer": []}) == {"buffer": buffer}
    assert round_trip([Touchy.calls], [[]]) == [[]] and buffer[0].inner.seen == 1


def test_a_class_whose_fields_have_changed_is_not_used():
    saved = collections.namedtuple("Transition", "action done", module=__name__)(1, 2)
    stored = save([saved])
    del saved
    [back] = stored.load([])
    assert type(back) is not Transition and back._fields == ("action", "done")


def test_no_module_that_a_checkpoint_names_is_imported(tmp_path):
    (tmp_path / "own.py").write_text(
        "import collections, enum\nPair = collections.namedtuple('Pair', 'a b')\n"
        "Mode = enum.Enum('Mode', 'fast slow')"
    )
    saving = "import own, surefoot; surefoot.Run('run').save(1, [own.Pair(1, own.Mode.slow)])"
    assert python(saving, cwd=tmp_path).returncode == 0
    loading = "import sys, surefoot; print(surefoot.load('run', []), 'own' in sys.modules)"
    assert python(loading, cwd=tmp_path).stdout == "[Pair(a=1, b=<Mode.slow: 2>)] False\n"


def with_attributes(record, attributes):
    vars(record).update(attributes)
    return record


class Labelled(dict):
    pass


class Zone(dt.tzinfo):
    def utcoffset(self, _):
        return dt.timedelta(hours=2)


KEYS = st.one_of(
    st.text(max_size=3),
    st.integers(),
    st.sampled_from([*Phase, *Level, Part(3), pathlib.Path("a/b"), Text("t")]),
    st.dates(),
)
LEAVES = st.one_of(
    KEYS,
    st.none(),
    st.booleans(),
    st.floats(),
    st.binary(max_size=3),
    st.datetimes(timezones=st.sampled_from([None, dt.timezone.utc, Zone()])),
    st.timedeltas(),
    st.times(),
    st.frozensets(KEYS, max_size=1),
    st.integers(0, 3).map(np.arange),
    st.sampled_from([np.float32(1), np.str_("a"), print, sys]),
)
NAMES = st.sampled_from(["a", "b", "_c"])
STATES = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=3).map(tuple),
        st.lists(inner, max_size=3).map(collections.deque),
        st.dictionaries(KEYS, inner, max_size=3),
        st.dictionaries(NAMES, inner).map(lambda flags: argparse.Namespace(**flags)),
        st.builds(Transition, inner, inner),
        st.builds(with_attributes, st.builds(Episode, inner), st.dictionaries(NAMES, inner)),
        st.builds(with_attributes, st.builds(Labelled), st.fixed_dictionaries({"a": inner})),
    ),
    max_leaves=8,
)


def spelt(value):
    """Equal only for values that are equal in type too, all the way down."""
    if isinstance(value, dict):
        parts = [*map(spelt, value.items()), *map(spelt, getattr(value, "__dict__", {}).items())]
    elif isinstance(value, (list, tuple, collections.deque, frozenset)):
        parts = list(map(spelt, value))
    elif isinstance(value, (Episode, argparse.Namespace)):
        parts = spelt(vars(value))
    else:
        parts = repr(value)
    return type(value), parts


@settings(derandomize=True, max_examples=300)
@given(STATES)
def test_a_mixed_state_comes_back_equal_or_is_refused_or_names_what_it_leaves_out(state):
    try:
        captured = uncopied({"state": state})
    except surefoot.SurefootError as error:
        assert "Cannot checkpoint 'state" in str(error)
        return
    back = save(captured).load({"state": None})["state"]
    assert (spelt(back) == spelt(state)) != bool(captured.omissions)


class Span(tuple):
    def __new__(cls, start, end):
        return super().__new__(cls, (start, end))


class Weighted(collections.namedtuple("Weighted", "start end")):
    pass


@pytest.mark.parametrize("cls", [Span, Weighted])
def test_the_attributes_of_a_subclass_of_tuple_come_back(cls, caplog):
    saved, target = cls(1, [2]), cls(0, [0])
    saved.weight, saved.sums, saved.last = 0.5, np.arange(3), saved[1]
    target.weight, target.log = 0.0, print
    checkpoint = checkpoint_of({"span": saved})
    filled, made = (checkpoint.load({"span": each})["span"] for each in (target, None))
    assert type(filled) is type(made) is cls
    assert filled.log is print
    for back in filled, made, checkpoint.load()["span"]:
        assert (back, back.weight, back.sums.tolist()) == (saved, 0.5, [0, 1, 2])
        assert back.last is back[1]
    assert not warnings_in(caplog)


def test_a_built_in_structures_fields_are_no_attributes(caplog):
    when = dt.datetime(2020, 1, 2).timetuple()
    assert checkpoint_of({"when": when}).load({"when": when})["when"] == tuple(when)
    assert "attribute" not in caplog.text
    assert "the class of a struct_time" in caplog.text


def test_attributes_that_repeat_a_dicts_items_follow_them():
    class Config(dict):
        def __init__(self, **items):
            super().__init__(items)
            vars(self).update(items)

    saved, target = Config(rate=0.5, epoch=7), Config(rate=1.0, epoch=0)
    saved.epoch = 8
    for each in saved, target:
        each[3] = vars(each)[3] = None  # No attribute can have such a name.
    checkpoint_of({"config": saved}).load({"config": target})
    assert (target, target.rate, target.epoch) == (saved, 0.5, 8)
