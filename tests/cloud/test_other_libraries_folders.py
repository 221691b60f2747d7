"""Other libraries' folders on a bucket, which knows only files."""

import numpy as np
from support import libraries
from support.buckets import copy_tree
from support.libraries import checked, made_by, problem
from support.runs import steps_in

import surefoot


def test_trainers_folders(s3, tmp_path):
    made_by(libraries.trainer_run, tmp_path)
    (tmp_path / "checkpoint-4/trainer_state.json").unlink()
    copy_tree(tmp_path, s3.url)
    assert steps_in(s3.url) == steps_in(f"{s3.url}/checkpoint-2") == [2]
    assert "trainer_state.json" in problem(s3.url) and not checked(f"{s3.url}/checkpoint-6")
    expected = surefoot.load(tmp_path / "checkpoint-2")["optimizer"]
    np.testing.assert_equal(surefoot.load(s3.url)["optimizer"], expected)


def test_dcps_folders(s3, tmp_path):
    made_by(libraries.dcp_run, tmp_path)
    (tmp_path / "step-4/__0_1.distcp").write_bytes(b"PK")
    copy_tree(tmp_path, s3.url)
    assert list(checked(s3.url)) == ["step-2", "step-4"]
    assert "step-4/__0_1.distcp' is damaged: it is cut short" in problem(s3.url)
