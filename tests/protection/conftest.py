import pytest
from support.fixtures import disk, drive, mount, no_pauses, small_disk  # noqa: F401


@pytest.fixture
def said(caplog):
    """What protection has said during this test."""
    from surefoot.protection.session import session

    session.report.said.clear()
    session.report.forget()
    return lambda: "\n".join(r.getMessage() for r in caplog.records if r.name == "surefoot")
