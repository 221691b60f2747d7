"""Tests of behaviour name no private module, so that a rename in the source does not break them."""

import pkgutil
import re
from pathlib import Path

import surefoot

TESTS = Path(__file__).parent
MAY_LOOK_INSIDE = (
    "support/",
    "conftest.py",
    # Unit tests of one layer
    "catalog/",
    "codec/",
    "formats/",
    "storage/",
    "cloud/test_bucket_settings.py",
    "cloud/test_bucket_store.py",
    "protection/test_mirror_generations.py",
    "protection/test_overwriting.py",
    "protection/test_sets.py",
    "protection/test_transaction.py",
    # This one schedules Surefoot's threads and processes itself.
    "faults/test_state_machine.py",
    # This one reads the source.
    "protection/test_disposal.py",
)


def test_no_test_of_behaviour_imports_or_patches_a_private_module():
    modules = {module.name for module in pkgutil.iter_modules(surefoot.__path__)}
    private = "|".join(modules - {"keras"})
    # A package's bare name in quotes is only looked for in `sys.modules`.
    use = re.compile(rf'surefoot\.({private})\b(?!")|from surefoot import .*\b({private})\b')
    found = [
        f"{name}: {line.strip()}"
        for path in sorted(TESTS.rglob("*.py"))
        if not (name := path.relative_to(TESTS).as_posix()).startswith(MAY_LOOK_INSIDE)
        for line in path.read_text("utf-8").splitlines()
        if use.search(line)
    ]
    assert not found, "Use a public name, or a helper in tests/support:\n" + "\n".join(found)
