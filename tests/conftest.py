import os
from pathlib import Path

import pytest
import torch  # noqa: F401  # First, since on the pretend GPU its import ends by importing that.
from hypothesis import HealthCheck, settings

from s4ext.cli import main
from tests import pretend_gpu, targets
from tests.pretend_gpu import left_out

# Tests also import ONNX Runtime themselves.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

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
        if any(mark.kwargs.get("reason") == "needs a GPU" for mark in item.iter_markers("skipif")):
            item.add_marker("gpu")
        if pretend_gpu.IS_ON and (reason := left_out.reason(item)):
            item.add_marker(pytest.mark.skip(reason=f"on the pretend GPU it {reason}"))


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """No test reads or fills the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("S4EXT_DATA_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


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
