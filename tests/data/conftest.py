import pytest


@pytest.fixture(autouse=True)
def own_home(tmp_path_factory, monkeypatch):
    """Keeps every test away from the user's cache."""
    monkeypatch.delenv("S4EXT_DATA_CACHE", raising=False)
    monkeypatch.setenv("HOME", str(home := tmp_path_factory.mktemp("home")))
    return home
