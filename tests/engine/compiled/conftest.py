import pytest


@pytest.fixture(params=["plain", "with bounds checks"])
def either_build(request, monkeypatch):
    monkeypatch.setenv("RAYFL_CHECK_BOUNDS", "0" if request.param == "plain" else "1")


@pytest.fixture
def bounds_checks(monkeypatch):
    monkeypatch.setenv("RAYFL_CHECK_BOUNDS", "1")
