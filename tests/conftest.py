import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from s4ext.cli import main
from tests import targets

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if targets.needs_gpu.mark in item.iter_markers("skipif"):
            item.add_marker("gpu")


@pytest.fixture(params=targets.ALL)
def target(request):
    with targets.open_target(*request.param) as opened:
        yield opened


@pytest.fixture
def reference_data():
    """The folder of real images and reference outputs, which is not part of the project."""
    if "S4EXT_TEST_DATA" not in os.environ:
        pytest.skip("S4EXT_TEST_DATA is not set")
    return Path(os.environ["S4EXT_TEST_DATA"])


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs `s4ext` in an empty folder. Gives its exit status, output and error output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.delenv("FORCE_COLOR", raising=False)

    def command(*arguments):
        with pytest.raises(SystemExit) as exit:
            main(list(map(str, arguments)))
        return exit.value.code, *capsys.readouterr()

    return command
