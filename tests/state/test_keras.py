"""A process can have only one backend, so each has two: one saves, and a new one resumes."""

import contextlib
from pathlib import Path

import pytest
from support.forking import having_imported

BACKENDS = ["tensorflow", "jax", "torch"]


@pytest.mark.timeout(900)
def test_every_backend_resumes_exactly_and_loads_what_the_others_saved(tmp_path):
    cases = Path(__file__).with_name("keras_cases.py")
    with contextlib.ExitStack() as stack:
        launchers = {}
        for backend in BACKENDS:
            launch = stack.enter_context(having_imported("keras", KERAS_BACKEND=backend))
            command = ["-m", "pytest", "-q", "-p", "no:cacheprovider", cases]
            launch([command], [{"FIT_FOLDER": tmp_path / backend}])
            launchers[backend] = launch
        for backend, launch in launchers.items():
            others = [tmp_path / other for other in BACKENDS if other != backend]
            launch([["-m", "frameworks.fitting", "keras", tmp_path / backend, *others]])
