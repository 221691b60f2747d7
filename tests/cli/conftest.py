import pytest
from support.commands import command  # noqa: F401
from support.fixtures import drive, no_pauses  # noqa: F401

from surefoot.commands import doctor


@pytest.fixture(autouse=True)
def short_speed_test(monkeypatch):
    monkeypatch.setattr(doctor, "SPEED_TEST_BYTES", 1 << 16)
