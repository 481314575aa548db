import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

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
