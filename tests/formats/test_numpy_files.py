"""`.npy` and `.npz` files, as NumPy writes them."""

import hypothesis
import hypothesis.extra.numpy as arrays
import hypothesis.strategies as st
import numpy as np
import pytest

import surefoot

pytestmark = pytest.mark.portable

TYPES = st.one_of(
    arrays.scalar_dtypes(),
    st.sampled_from(["S3", "<U2", ">U4"]).map(np.dtype),
    st.just(np.dtype([("it's", ">i2", (2,)), ("é", [("c", "f4"), ("d", "S2")])])),
)
ARRAYS = arrays.arrays(TYPES, arrays.array_shapes(min_dims=0, min_side=0, max_side=3))


@hypothesis.settings(derandomize=True, max_examples=80)
@hypothesis.given(ARRAYS, st.sampled_from("CF"), st.sampled_from([np.savez, np.savez_compressed]))
def test_random_arrays_come_back_as_numpy_gives_them(tmp_path_factory, array, order, save):
    folder, array = tmp_path_factory.getbasetemp(), np.array(array, order=order)
    np.save(folder / "random.npy", array)
    save(folder / "random.npz", **{"a/b": array, "other": np.ones(2)})
    expected = array.astype(array.dtype.newbyteorder("="))
    for loaded in surefoot.load(folder / "random.npy"), surefoot.load(folder / "random.npz")["a/b"]:
        assert (loaded.dtype, loaded.shape) == (expected.dtype, expected.shape)
        assert loaded.tobytes() == expected.tobytes() and loaded.flags.writeable


def test_arrays_of_objects_become_lists_and_values(tmp_path):
    grid = np.array([[1, "a"], [None, 2.5]], object, order="F")
    np.savez(tmp_path / "x.npz", grid=grid, config={"w": np.ones(2), "function": print})
    loaded = surefoot.load(tmp_path / "x.npz")
    assert loaded["grid"] == grid.tolist() and loaded["config"]["w"].tolist() == [1, 1]
    assert loaded["config"]["function"].type == "builtins.print"


def test_a_long_header_and_an_empty_archive(tmp_path):
    wide = np.ones(2, [(f"名{n}", "i2") for n in range(200)])
    with pytest.warns(UserWarning, match="format 3.0"):
        np.savez_compressed(tmp_path / "wide.npz", wide=wide)
    np.savez(tmp_path / "empty.npz")
    assert surefoot.load(tmp_path / "wide.npz")["wide"].tolist() == wide.tolist()
    assert surefoot.load(tmp_path / "empty.npz") == {}


@pytest.mark.parametrize(
    ("description", "shape"),
    [
        ("'<f4'", "(1000000000000,)"),
        ("'<f4'", "(-1,)"),
        ("'<f4'", "(0, 4611686018427387904, 4611686018427387904)"),
        ("'<U0'", "(1000000000000,)"),
        ("'<M8[s/0]'", "(1,)"),
        ("'<f4'", "-" * 20_000 + "1"),
        ("'<f4'", "()" * 20_000),
        ("[('a'," * 50 + "'<f4'" + ")]" * 50, "(1,)"),
    ],
    ids=range(8),
)
def test_a_header_that_cannot_be_true_is_refused(tmp_path, description, shape):
    header = f"{{'descr': {description}, 'fortran_order': False, 'shape': {shape}}}\n".encode()
    start = b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little")
    (tmp_path / "x.npy").write_bytes(start + header + bytes(64))
    with pytest.raises(surefoot.SurefootError, match=r"x\.npy"):
        surefoot.load(tmp_path / "x.npy")


@pytest.mark.parametrize("dtype", ["<U2", "<i4,<U1"])
def test_text_that_is_not_unicode_is_damage(tmp_path, dtype):
    np.save(tmp_path / "x.npy", np.frombuffer(b"\x7f" * 16, dtype))
    with pytest.raises(surefoot.DamagedError, match="not Unicode"):
        surefoot.load(tmp_path / "x.npy")
