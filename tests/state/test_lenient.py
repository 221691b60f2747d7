"""`strict=False`, `rename`, and what a mismatch suggests."""

import ast
import collections
import re

import numpy as np
import pytest
from support.states import Holder, checkpoint_of

import surefoot


def ones(*shape, dtype="f4"):
    return np.ones(shape, dtype)


def zeros(*shape, dtype="f4"):
    return np.zeros(shape, dtype)


def names(tree, prefix=""):
    if not isinstance(tree, (dict, list)):
        return [prefix[:-1]]
    items = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return [name for key, item in items for name in names(item, f"{prefix}{key}/")]


def refusal(checkpoint, into, **options):
    with pytest.raises(surefoot.MismatchError) as caught:
        checkpoint.load(into, **options)
    return caught.value


def suggested(error):
    found = re.search(r"rename=(\{.*\})", error.remedy)
    return found and ast.literal_eval(found[1])


def test_what_fits_is_taken_and_both_sides_are_logged(caplog):
    saved = {"net": {"body": ones(2), "head": ones(3), "old": ones(1)}, "gone": 1, "step": 7}
    net = {"body": zeros(2), "head": zeros(9), "new": zeros(1)}
    got = checkpoint_of(saved).load({"net": net, "ema": zeros(2), "step": 0}, strict=False)
    assert {k: v.sum() for k, v in net.items()} == {"body": 2, "head": 0, "new": 0}
    assert list(got) == ["net", "ema", "step"] and got["step"] == 7
    target, checkpoint = caplog.text.split("Left in the checkpoint")
    assert all(name in target for name in ("'net/head'", "'net/new'", "'ema'"))
    assert "'net/old'" in checkpoint and "'gone'" in checkpoint and "body" not in caplog.text


def test_a_script_that_gained_an_entry_resumes(tmp_path, caplog):
    with surefoot.Run(tmp_path) as run:
        run.save(5, {"w": ones(2), "object": Holder(a=1)})
        state = {"w": zeros(2), "ema": ones(3), "object": Holder(a=0, b=2)}
        got, step = run.resume(state, strict=False)
    assert (step, got["w"][0], got["ema"][0]) == (5, 1, 1) and "ema" in caplog.text
    assert got["object"].state == {"a": 1, "b": 2}


def test_a_load_that_all_fits_says_nothing(caplog):
    checkpoint = checkpoint_of({"w": ones(2), "step": 1})
    caplog.clear()
    checkpoint.load({"w": zeros(2), "step": 0}, strict=False)
    assert not caplog.text


def test_sequences_keep_their_length_and_type():
    checkpoint = checkpoint_of({"a": (ones(1), ones(2)), "b": [ones(1), ones(1)]})
    got = checkpoint.load({"a": (zeros(3), zeros(2), zeros(1)), "b": [zeros(1)]}, strict=False)
    assert [x.sum() for x in got["a"]] == [0, 2, 0] and type(got["a"]) is tuple
    assert [x.sum() for x in got["b"]] == [1]


def test_the_log_is_bounded(caplog):
    saved = {f"old{n}": ones(1) for n in range(500)} | {"w": ones(1)}
    into = {f"new{n}": zeros(1) for n in range(500)} | {"w": zeros(1)}
    checkpoint_of(saved).load(into, strict=False)
    assert caplog.text.count("and 480 more") == 2 and len(caplog.text) < 3000


def test_only_floats_are_cast_and_an_overflow_is_reported(caplog):
    import ml_dtypes

    saved = {"a": ones(2, dtype=ml_dtypes.bfloat16), "big": ones(1) * 1e9, "i": ones(2, dtype="i4")}
    into = {"a": zeros(2, dtype="f2"), "big": zeros(1, dtype="f2"), "i": zeros(2)}
    checkpoint = checkpoint_of(saved)
    assert "strict=False" in refusal(checkpoint, into).remedy
    got = checkpoint.load(into, strict=False)
    assert got["a"].dtype == "f2" and got["a"].tolist() == [1, 1] and not got["i"].any()
    assert "'big' has values too large" in caplog.text


@pytest.mark.parametrize(
    "into",
    [
        {"other": zeros(5)},
        {"net": {"w": zeros(5)}},
        {"net": {"w": zeros(5)}, "step": 0, "rng": np.random.RandomState(1)},
        {"epoch": 0},
        zeros(2),
    ],
)
def test_matching_nothing_is_an_error_even_beside_a_step(into):
    checkpoint = checkpoint_of({"net": {"w": ones(2)}, "step": 3, "rng": np.random.RandomState(0)})
    assert "strict=False" not in refusal(checkpoint, into, strict=False).remedy
    assert "strict=False" not in refusal(checkpoint, into).remedy


def test_damage_is_not_excused_and_nothing_is_assigned():
    checkpoint = checkpoint_of({"a": ones(4), "b": ones(4000)})
    (data,) = [name for name in checkpoint._reference.files if ".data" in name]
    with open(checkpoint._reference.store.locate(data), "r+b") as file:
        file.seek(8000)
        file.write(b"\7")
    into = {"a": zeros(4), "b": zeros(4000), "c": 0}
    with pytest.raises(surefoot.DamagedError):
        checkpoint.load(into, strict=False)
    assert not into["a"].any()


@pytest.mark.parametrize(
    ("rename", "expected"),
    [
        ({"module.": ""}, ["net/w", "net/net.b"]),
        ({"net": "model"}, ["model/module.w", "model/net.b"]),
        ({"net": "model", "module.": ""}, ["model/w", "model/net.b"]),
        ({"net/module.": "net/a.", "net/": "b/"}, ["net/a.w", "b/net.b"]),
        ({"": "x."}, ["net/x.module.w", "net/x.net.b"]),
        ({"": "x.", "net/module.": "net/"}, ["net/w", "net/x.net.b"]),
        ({"net/": ""}, ["module.w", "net.b"]),
        ({"net": ""}, ["module.w", "net.b"]),
        ({"net": "a/0"}, ["a/0/module.w", "a/0/net.b"]),
        (lambda name: name.replace("module.", "m_"), ["net/m_w", "net/net.b"]),
    ],
)
def test_renaming_with_no_target(rename, expected):
    saved = {"net": {"module.w": ones(1), "net.b": ones(1)}, "settings": {"module.x": 1}}
    other = "settings/m_x" if callable(rename) else "settings/module.x"
    assert names(checkpoint_of(saved).load(rename=rename)) == [*expected, other]


def test_renaming_moves_entries_out_of_lists_and_keeps_types():
    point = collections.namedtuple("Point", "x y")(ones(1), 2)
    checkpoint = checkpoint_of({"all": [{"lr": 1}, {"lr": 2}], "p": point, "n": {3: (1, 2)}})
    got = checkpoint.load(rename={"all/0": "first", "p": "q", "n": "m"})
    assert got["first"] == {"lr": 1} and got["q"].y == 2 and got["m"] == {3: (1, 2)}
    assert checkpoint_of({"w": ones(1)}).load(rename={"": "net/"})["net"]["w"] == 1


def test_an_inner_entry_is_renamed_with_its_plain_values():
    checkpoint = checkpoint_of({"all": {"net": {"w": ones(1), "about": {"net": 1}}}})
    assert names(checkpoint.load(rename={"net": "m"})) == ["all/m/w", "all/m/about/net"]


def test_names_can_swap():
    got = checkpoint_of({"a": 1, "b": 2}).load({"a": 0, "b": 0}, rename={"a": "b", "b": "a"})
    assert got == {"a": 2, "b": 1}


@pytest.mark.parametrize("rename", [{"a": "b"}, {"a": "c"}, {"c": "a"}, {"a": "b/x"}, lambda _: ""])
def test_names_that_collide_are_refused(rename):
    checkpoint = checkpoint_of({"a": ones(1), "b": ones(1), "c": {"x": ones(1)}})
    assert "rename puts both" in str(refusal(checkpoint, None, rename=rename, strict=False))


@pytest.mark.parametrize(
    "options", [{"rename": "module."}, {"rename": {"a": None}}, {"rename": [1]}, {"strict": "no"}]
)
def test_a_bad_argument_is_refused_before_the_first_save(tmp_path, options):
    with surefoot.Run(tmp_path) as run, pytest.raises(TypeError, match="must"):
        run.resume({}, **options)


def test_a_function_must_return_a_name():
    with pytest.raises(TypeError, match="gave None for 'a'"):
        checkpoint_of({"a": 1}).load(rename=lambda name: None)


def weights(prefix, make):
    return {f"{prefix}{n}.{part}": make(2) for n in range(3) for part in ("weight", "bias")}


@pytest.mark.parametrize(
    ("saved", "into", "expected"),
    [
        (weights("module.", ones), weights("", zeros), {"module.": ""}),
        ({"m": weights("module.", ones)}, {"m": weights("", zeros)}, {"module.": ""}),
        ({"m": weights("", ones), "n": 1}, {"m": weights("a.", zeros), "n": 0}, {"": "a."}),
        ({"old": weights("", ones)}, {"m": weights("", zeros)}, {"old": "m"}),
        ({"old": weights("a.", ones)}, {"m": weights("", zeros)}, {"old/a.": "m/"}),
        (weights("", ones), {"m": weights("", zeros)}, {"": "m/"}),
        ({"w": ones(2), "global_step": 1}, {"v": zeros(2), "step": 0}, None),
    ],
)
def test_a_mismatch_suggests_the_rename_that_mends_it(saved, into, expected):
    checkpoint = checkpoint_of(saved)
    error = refusal(checkpoint, into)
    assert suggested(error) == (expected or {"w": "v", "global_step": "step"})
    assert "strict" not in error.remedy
    checkpoint.load(into, rename=suggested(error))


def test_no_rename_is_suggested_that_would_not_mend_it_or_is_a_toss_up():
    checkpoint = checkpoint_of(weights("module.", ones))
    assert not suggested(refusal(checkpoint, weights("", lambda _: zeros(5))))
    twins = checkpoint_of({"a": weights("", ones), "b": weights("", ones)})
    assert not suggested(refusal(twins, {"m": weights("", zeros)}))
    error = refusal(checkpoint, weights("", zeros) | {"2.bias": zeros(9)})
    assert "strict=False and rename={'module.': ''}" in error.remedy
