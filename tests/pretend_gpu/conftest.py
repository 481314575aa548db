import pytest

from tests.pretend_gpu import fashion


@pytest.fixture(scope="session")
def job(tmp_path_factory):
    return fashion.write_job(tmp_path_factory.mktemp("job"))
