"""The tests in this folder need protection, so one child under `surefoot run` runs them all.

To debug one in place: `python -m surefoot run -m pytest tests/protection/hooks/test_keras.py`.
"""

from pathlib import Path

import pytest
from support import background, protected_child

HERE = Path(__file__).parent
CHILD = pytest.StashKey[protected_child.Child]()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item):
    if HERE not in item.path.parents or protected_child.is_protected():
        return None
    config = item.config
    if CHILD not in config.stash or config.stash[CHILD].has_ended():
        paths = {each.path for each in item.session.items if HERE in each.path.parents}
        config.stash[CHILD] = protected_child.Child(config, sorted(paths))
    item.session._setupstate.teardown_exact(None)  # The next test here begins with no fixtures.
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    for report in config.stash[CHILD].run(item):
        item.ihook.pytest_runtest_logreport(report=report)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
    return True


def pytest_sessionfinish(session):
    if CHILD in session.config.stash and (failure := session.config.stash[CHILD].close()):
        print(failure)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture(autouse=True)
def _listings_show_everything():
    """Otherwise no test here could tell that protection had left something behind."""
    with background.listing_as_others_do():
        yield
