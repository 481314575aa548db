import pytest

from tests.pipeline.conftest import copied, finished, job
from tests.pipeline.test_methods import size_pays
from tests.report import pages

__all__ = ["copied", "finished", "job", "size_pays"]


@pytest.fixture(scope="session")
def page(finished, tmp_path_factory):
    return pages.report(finished[0], tmp_path_factory.mktemp("report") / "report.html")
