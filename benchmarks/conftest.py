import pytest
from rich.console import Console

from s4ext.bench import suite
from s4ext.bench.table import table

ROWS = pytest.StashKey[list]()


def pytest_addoption(parser):
    parser.addoption("--device", default="auto")
    parser.addoption("--dtype", default="auto")
    parser.addoption("--backend", default="native")
    parser.addoption("--rounds", type=int, default=3)


def _setting(config):
    return suite.named_setting(*map(config.getoption, ("device", "dtype", "backend")))


@pytest.fixture
def setting(request):
    return _setting(request.config)


@pytest.fixture
def rows(request):
    """The rows for the closing table."""
    return request.config.stash.setdefault(ROWS, [])


def pytest_terminal_summary(config):
    if rows := config.stash.get(ROWS, []):
        Console().print(table(suite.machine(_setting(config)), rows))
