import pytest
from support.fixtures import disk, drive, mount, no_pauses, small_disk  # noqa: F401


@pytest.fixture
def said(caplog):
    """What protection has said during this test."""
    from support import background

    background.forget_what_was_said()
    return lambda: "\n".join(r.getMessage() for r in caplog.records if r.name == "surefoot")
