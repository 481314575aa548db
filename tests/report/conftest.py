import pytest

from tests.report import pages
from tests.run.conftest import copied, finished, job
from tests.run.test_methods import size_pays

__all__ = ["copied", "finished", "job", "size_pays"]


@pytest.fixture(scope="session")
def page(finished, tmp_path_factory):
    return pages.report(finished[0], tmp_path_factory.mktemp("report") / "report.html")
