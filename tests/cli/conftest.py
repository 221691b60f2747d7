import pytest
from support.commands import command  # noqa: F401
from support.fixtures import drive, no_pauses  # noqa: F401
from support.thresholds import set_thresholds


@pytest.fixture(autouse=True)
def short_speed_test(monkeypatch):
    set_thresholds(monkeypatch, speed_test_bytes=1 << 16)
